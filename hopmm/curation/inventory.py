import os
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from tqdm import tqdm

from hopmm.curation.findings import FindingsCheck
from hopmm.errors import UserError
from hopmm.extras import import_extra
from hopmm.media import Footage, VideoSampling
from hopmm.media.archives import file_exists
from hopmm.media.loading import read_footage
from hopmm.readers import Problem, Record, RecordFile
from hopmm.readers.formats import NO_FRAMES, missing_file


@dataclass
class Inventory:
    """All that a file holds. A record whose frames are bad is both a record and a problem."""

    records: list[Record]
    problems: list[Problem]
    frames: dict[Footage, list[str]]
    """Names for each clip's frames: their pixels' hashes, or without decoding their paths."""
    labels: Counter[str] = field(default_factory=Counter)
    """How many findings the rows give of each label."""

    @classmethod
    def take(
        cls,
        file: RecordFile,
        sampling: VideoSampling,
        decode: bool,
        finding_columns: Mapping[str, Any] | None = None,
    ) -> 'Inventory':
        """`finding_columns` are those that a model reads. See `FindingsCheck`."""
        entries = list(file.entries(needs_files=False, needs_answers=False))
        records = [entry for entry in entries if isinstance(entry, Record)]
        findings = FindingsCheck(records, finding_columns or {})
        frames, faults = _inspect(records, sampling, decode, findings)
        is_labelled = any(record.references for record in records)
        if records and not is_labelled:
            file.source.notes['questions without answers, which can only be answered'] = len(
                records
            )

        problems = []
        for entry in entries:
            if isinstance(entry, Problem):
                problems.append(entry)
                continue
            if is_labelled and not entry.references:
                problems.append(Problem(entry.origin, '"answer" is missing'))
            if entry.footage in faults:
                problems.append(Problem(entry.origin, faults[entry.footage]))
            problems += [
                Problem(entry.origin, fault) for fault in findings.faults.get(entry.id, ())
            ]
        if decode and frames:
            problems += [Problem(str(file.path), fault) for fault in findings.column_faults()]
        if file.source.lacks_frames:
            problems.append(Problem(str(file.path), NO_FRAMES))
        if not entries:
            problems.append(Problem(str(file.path), 'the file has no usable rows'))
        return cls(
            records, list(dict.fromkeys(problems)), frames, sum(findings.labels.values(), Counter())
        )


def _inspect(
    records: Sequence[Record], sampling: VideoSampling, decode: bool, findings: FindingsCheck
) -> tuple[dict[Footage, list[str]], dict[Footage, str]]:
    """The names of the good clips' frames, and the faults of the others."""
    clips: dict[Footage, list[Record]] = {}
    for record in records:
        clips.setdefault(record.footage, []).append(record)

    def inspect(clip: Footage) -> list[str] | str:
        try:
            if fault := missing_file(clip):
                return fault
            frames = read_footage(clip, sampling) if decode else None
            if clip.files:
                findings.check(clips[clip], frames)
            if frames is None:
                return [os.path.realpath(path) for path in clip.images]
            return [frame.digest for frame in frames]
        except UserError as error:
            return str(error)

    if decode and any(clip.video and file_exists(clip.video) for clip in clips):
        import_extra('av', 'video', 'reading a video')  # once, not as every row's problem
    pool = ThreadPoolExecutor(min(8, os.cpu_count() or 1))
    try:
        results = (pool.map if decode else map)(inspect, clips)
        progress = tqdm(results, 'Reading clips', len(clips), leave=False, delay=2)
        found = dict(zip(clips, progress, strict=True))
    finally:
        pool.shutdown(cancel_futures=True)  # so that Ctrl-C does not wait for the rest
    return (
        {clip: names for clip, names in found.items() if isinstance(names, list)},
        {clip: fault for clip, fault in found.items() if isinstance(fault, str)},
    )
