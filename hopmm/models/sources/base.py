"""What the sources of findings have in common."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import interpolate, pad

from hopmm.errors import UserError, some_of
from hopmm.findings import Finding
from hopmm.findings.geometry import area_of
from hopmm.findings.masks import MASK_SIZE, split_label_map
from hopmm.models.encoders import Encoder
from hopmm.models.token_source import Extractor
from hopmm.structures import Context, Features, Frame

MAX_DETECTIONS = 300
"""Of a frame's boxes, the most confident this many are kept."""


class FindingSource(Extractor):
    """Gives each frame's findings to `SceneWords`. Registered in `SOURCES`.

    Write `find`. Put costly frozen work in `extract`, and it is cached. For a model that gives
    boxes or a label map, `Detector` and `Segmenter` have both.

    Args:
        names: For a label, the word to tell in its place, or None to leave it out.
        labels: The only labels to keep, before `names` applies. By default all.
        classes: The labels by class number, in place of those that the model or the file has.
        min_score: Less confident findings are left out.
        min_area: Smaller findings are left out. It is a share of the frame.
    """

    unused_by_extract: Collection[str] = ('names', 'labels', 'classes', 'min_score', 'min_area')

    def __init__(
        self,
        names: Mapping[str, str | None] | None = None,
        labels: Sequence[str] | None = None,
        classes: Sequence[str] | None = None,
        min_score: float = 0.5,
        min_area: float = 0.0,
    ) -> None:
        super().__init__()
        for key, share in {'min_score': min_score, 'min_area': min_area}.items():
            if not isinstance(share, int | float) or not 0 <= share <= 1:
                raise UserError(f'{key} must be from 0 to 1, not {share!r}')
        for key, words in {'labels': labels, 'classes': classes}.items():
            if words is not None and not _are_words(words):
                raise UserError(f"{key} must be a list such as ['car', 'person'], not {words!r}")
        names = {} if names is None else names
        told = isinstance(names, Mapping) and [word for word in names.values() if word is not None]
        if not _are_words(told):
            raise UserError(f"names must be a dict such as {{'person': 'walker'}}, not {names!r}")
        self.names, self.labels, self.given_classes = dict(names), labels, classes
        self.min_score, self.min_area = min_score, min_area

    def find(self, features: Features, context: Context) -> list[list[Finding]]:
        """Each frame's findings, from what `extract` gave. A clip's frames come together."""
        raise NotImplementedError

    def read_classes(self) -> Sequence[str]:
        """The labels that it can give, by class number, if those are known."""
        return ()

    @cached_property
    def classes(self) -> Sequence[str]:
        return self.given_classes or self.read_classes()

    def check_encoder(self, encoder: Encoder) -> None:
        """Called once the weights are loaded. A misspelt label would silently go untold."""
        if self.classes and (unknown := {*self.names, *(self.labels or ())} - {*self.classes}):
            known = some_of({*self.classes}, 100)
            raise UserError(f'it has no label {some_of(unknown)}; its labels are {known}')

    def name_of(self, number: int) -> str:
        if not 0 <= number < len(self.classes):
            raise UserError(
                f'{type(self).__name__} has names for {len(self.classes)} classes, and found class '
                f'{number}; give them all as `classes`'
            )
        return self.classes[number]

    def forward(self, features: Features, context: Context) -> list[list[Finding]]:
        """What `find` gives and the options keep, under the words that are to be told."""
        found = self.find(features, context)
        if len(found) != len(context.frames):
            raise UserError(f'{type(self).__name__}.find must give one list for each frame')
        return [
            [replace(f, label=self._word_for(f.label)) for f in findings if self._keeps(f)]
            for findings in found
        ]

    def _keeps(self, finding: Finding) -> bool:
        return (
            finding.score >= self.min_score
            and (self.labels is None or finding.label in self.labels)
            and self.names.get(finding.label, '') is not None
            and area_of(finding) > self.min_area
        )

    def _word_for(self, label: str) -> str:
        return ' '.join((self.names.get(label) or label.replace('_', ' ')).split())


class Detector(FindingSource):
    """A model that gives boxes. Write `detect` and `read_classes`."""

    def detect(self, context: Context) -> tuple[Tensor, Tensor, Tensor]:
        """Of the context's one frame: boxes (N, 4) as left, top, right and bottom in pixels,
        scores (N), and class numbers (N).
        """
        raise NotImplementedError

    def extract(self, context: Context) -> Features:
        with in_fp32(context):
            return frame_by_frame(lambda one: pack_boxes(one.frames[0], *self.detect(one)), context)

    def find(self, features: Features, context: Context) -> list[list[Finding]]:
        return unpack_boxes(features, self)


class Segmenter(FindingSource):
    """A model that gives each pixel a class. Write `segment` and `read_classes`."""

    def segment(self, context: Context) -> Tensor:
        """Of the context's one frame: (classes, height, width) probabilities, or (height, width)
        class numbers. They cover the whole frame, at any resolution.
        """
        raise NotImplementedError

    def extract(self, context: Context) -> Features:
        return frame_by_frame(lambda one: pack_map(self.segment(one)), context)

    def find(self, features: Features, context: Context) -> list[list[Finding]]:
        return unpack_maps(features, self)


def pack_boxes(frame: Frame, boxes: Tensor, scores: Tensor, labels: Tensor) -> Features:
    """One frame's features. Padding has a score of 0."""
    height, width = frame.pixels.shape[:2]
    shares = (boxes.float() / boxes.new_tensor([width, height] * 2).float()).clamp(0, 1)
    rows = torch.cat([shares, scores.float()[:, None], labels.float()[:, None]], dim=1)
    rows = rows[scores.argsort(descending=True, stable=True)[:MAX_DETECTIONS]]
    return {'detections': pad(rows, (0, 0, 0, MAX_DETECTIONS - len(rows)))}  # (300, 6)


def unpack_boxes(features: Features, source: FindingSource) -> list[list[Finding]]:
    return [
        [
            Finding(source.name_of(int(label)), score, (left, top, right, bottom))
            for left, top, right, bottom, score, label in rows
            if score > 0 and score >= source.min_score
        ]
        for rows in features['detections'].tolist()
    ]


def pack_map(segmentation: Tensor) -> Features:
    """One frame's features, from what `Segmenter.segment` gives. A class below 0 is none."""
    if segmentation.ndim == 2:
        labels = interpolate(segmentation[None, None].float(), MASK_SIZE, mode='nearest-exact')[
            0, 0
        ]
        scores = torch.ones_like(labels)
    else:
        scores, labels = interpolate(segmentation[None].float(), MASK_SIZE, mode='bilinear')[0].max(
            0
        )
    return {'label_map': labels.short(), 'score_map': (255 * scores).round().byte()}


def as_probabilities(scores: Tensor, head: Any) -> Tensor:
    """From the (classes, height, width) that a decode head of mmsegmentation predicts."""
    if hasattr(head, 'num_queries'):  # a mask classifier sums its queries' probabilities
        return scores / scores.sum(dim=0).clamp(min=1e-9)
    return scores.softmax(dim=0)


def unpack_maps(features: Features, source: FindingSource) -> list[list[Finding]]:
    def name_of(number: int) -> str | None:
        return None if number < 0 else source.name_of(number)

    maps = zip(*(features[key].cpu().numpy() for key in ('label_map', 'score_map')), strict=True)
    return [split_label_map(labels, name_of, scores / 255) for labels, scores in maps]


def in_fp32(context: Context) -> torch.autocast:
    """bf16 would round a box's corners by several pixels."""
    return torch.autocast(context.device.type, enabled=False)


def frame_by_frame(extract: Callable[[Context], Features], context: Context) -> Features:
    frames = [extract(context.take([row])) for row in range(len(context.frames))]
    return {key: torch.stack([each[key] for each in frames]) for key in frames[0]}


def _are_words(words: Any) -> bool:
    return isinstance(words, list | tuple) and all(isinstance(w, str) and w.strip() for w in words)
