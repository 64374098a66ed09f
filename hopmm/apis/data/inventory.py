import os
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from tqdm import tqdm

from hopmm.apis.data.findings import FindingsCheck
from hopmm.errors import UserError
from hopmm.media import Footage, VideoSampling
from hopmm.media.archives import file_exists
from hopmm.media.loading import read_footage
from hopmm.media.notes import collect_notes
from hopmm.readers import Problem, Record, RecordFile
from hopmm.readers.formats import NO_FRAMES, missing_file
from hopmm.utils.extras import import_extra


@dataclass
class Inventory:
    """The contents of a data file. A row with bad frames is both a record and a problem."""

    records: list[Record]
    problems: list[Problem]
    frames: dict[Footage, list[str]]
    """Identifiers for each clip's frames: their pixel hashes, or their paths if not decoded."""
    labels: Counter[str] = field(default_factory=Counter)
    """How many findings the rows give of each label."""
    media_notes: Mapping[str, set[str]] = field(default_factory=dict)
    """For each kind of note from decoding, the images and videos that it applies to."""

    @classmethod
    def take(
        cls,
        file: RecordFile,
        sampling: VideoSampling,
        decode: bool,
        finding_columns: Mapping[str, Any] | None = None,
    ) -> 'Inventory':
        """Reads and checks a file. `finding_columns` is passed to `FindingsCheck` as `sources`."""
        entries = list(file.entries(needs_files=False, needs_answers=False))
        records = [entry for entry in entries if isinstance(entry, Record)]
        findings = FindingsCheck(records, finding_columns or {})
        frames, faults, media_notes = _inspect(records, sampling, decode, findings)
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
        if frames:
            problems += [Problem(str(file.path), fault) for fault in findings.column_faults(decode)]
        if file.source.lacks_frames:
            problems.append(Problem(str(file.path), NO_FRAMES))
        if not entries:
            problems.append(Problem(str(file.path), 'the file has no usable rows'))
        for column, count in (+findings.unknown).items():
            file.source.notes[f'frames with no file or time in "{column}", and so no text'] = count
        labels = sum(findings.labels.values(), Counter[str]())
        return cls(records, list(dict.fromkeys(problems)), frames, labels, media_notes)


def _inspect(
    records: Sequence[Record], sampling: VideoSampling, decode: bool, findings: FindingsCheck
) -> tuple[dict[Footage, list[str]], dict[Footage, str], dict[str, set[str]]]:
    """Returns the good clips' frame identifiers, the bad clips' errors, and the media notes."""
    clips: dict[Footage, list[Record]] = {}
    for record in records:
        clips.setdefault(record.footage, []).append(record)
    noted: list[tuple[str, str]] = []

    def inspect(clip: Footage) -> list[str] | str:
        try:
            if fault := missing_file(clip):
                return fault
            with collect_notes() as notes:
                frames = read_footage(clip, sampling) if decode else None
            noted.extend(notes)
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
    media_notes = defaultdict(set)
    for kind, name in sorted(noted):
        media_notes[kind].add(name)
    return (
        {clip: names for clip, names in found.items() if isinstance(names, list)},
        {clip: fault for clip, fault in found.items() if isinstance(fault, str)},
        dict(media_notes),
    )
