"""Probes, which answer again without one of the inputs to see whether the model uses it."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from hopmm.errors import UserError
from hopmm.readers import Record
from hopmm.readers.findings.cells import holds_findings
from hopmm.readers.frame_labels import FRAME_LABELS
from hopmm.structures import Frame, Sample


@dataclass(frozen=True)
class Probe:
    """A change to the model's inputs at test time. The default changes nothing."""

    blanks_frames: bool = False
    donors: Mapping[int, int] = field(default_factory=dict)
    """Maps a row's index to the index of the row whose frames it gets instead."""
    without_hints: tuple[str, ...] = ()

    def rows_to_load(self, rows: list[int]) -> list[int]:
        return rows + [self.donors.get(row, row) for row in rows] if self.donors else rows

    def apply(self, loaded: list[Sample]) -> list[Sample]:
        """Turns the samples loaded for `rows_to_load` into one modified sample for each row."""
        if self.donors:
            own, donors = loaded[: len(loaded) // 2], loaded[len(loaded) // 2 :]
            return [_showing(a, b.frames, b.fields) for a, b in zip(own, donors, strict=True)]
        if self.blanks_frames:
            return [_showing(sample, list(map(_blank, sample.frames)), {}) for sample in loaded]
        return loaded


def standard_probes(records: Sequence[Record], hints: Sequence[str]) -> dict[str, Probe]:
    return {
        'blank_frames': Probe(blanks_frames=True),
        'other_clip': Probe(donors=_choose_donors(records)),
        **{f'without_{name}': Probe(without_hints=(name,)) for name in hints},
    }


def _showing(sample: Sample, frames: Sequence[Frame], their_fields: Mapping) -> Sample:
    """Replaces a sample's frames, and with them the findings that describe those frames."""
    own = (key for key, cell in sample.fields.items() if holds_findings(key, cell))
    findings = {key: their_fields.get(key, []) for key in own}
    fields = {**sample.fields, **findings}
    if len(frames) != len(sample.frames):
        fields.pop(FRAME_LABELS, None)
    return replace(sample, frames=frames, fields=fields)


def _blank(frame: Frame) -> Frame:
    return replace(frame, pixels=np.zeros_like(frame.pixels))


def _choose_donors(records: Sequence[Record]) -> dict[int, int]:
    """Gives each clip the frames of the next clip in a seeded shuffle, so never its own."""
    filmed = {index: r.clip_key for index, r in enumerate(records) if r.footage.files}
    a_row_of = {clip: index for index, clip in filmed.items()}
    clips = list(a_row_of)
    if len(clips) < 2:
        raise UserError('--probe shows each question another clip, and so needs two clips')
    random.Random(0).shuffle(clips)
    next_clip = dict(zip(clips, [*clips[1:], clips[0]], strict=True))
    return {index: a_row_of[next_clip[clip]] for index, clip in filmed.items()}
