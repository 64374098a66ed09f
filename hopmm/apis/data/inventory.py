"""Reads a file of questions with its frames and findings, and collects all that is wrong."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from threading import Lock
from typing import Any

from tqdm import tqdm

from hopmm.errors import UserError, some_of
from hopmm.media import Footage, VideoSampling
from hopmm.media.archives import file_exists
from hopmm.media.checks import collect_notes
from hopmm.media.decoding import read_footage
from hopmm.media.frame import Frame
from hopmm.readers import Problem, Record, RecordFile
from hopmm.readers.findings.cells import ClassNames, holds_findings
from hopmm.readers.findings.coverage import NO_MATCH, Coverage
from hopmm.readers.findings.reading import read_cell
from hopmm.readers.formats import NO_FRAMES, missing_file
from hopmm.readers.rows import column_name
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


class FindingsCheck:
    """Checks the `findings` and `findings_NAME` columns in use, and any that the model reads.

    Args:
        records: The records of the table.
        sources: The model's `ColumnFindings`, by the column that each reads.
    """

    def __init__(self, records: Sequence[Record], sources: Mapping[str, Any]) -> None:
        self.sources = {column_name(key): source for key, source in sources.items()}
        held = (
            column_name(key)
            for record in records
            for key, value in record.fields.items()
            if holds_findings(key, value)
        )
        self.labels = {column: Counter[str]() for column in (*dict.fromkeys(held), *self.sources)}
        """How many findings each column has of each label."""
        self.faults: dict[str, list[str]] = {}
        """The error messages for each record id."""
        self.unknown = Counter[str]()
        """How many frames each column has no file or time for."""
        self._coverage = {column: Coverage() for column in self.labels}
        self._lock = Lock()  # clips are checked in parallel threads

    def check(self, records: Sequence[Record], frames: Sequence[Frame] | None) -> None:
        """Checks one clip's records. Without `frames`, it only checks that the files exist."""
        for column in self.labels:
            known: dict[str, str | None] = {}  # a clip's questions mostly repeat their cell
            for record in records:
                cell = {column_name(str(k)): v for k, v in record.fields.items()}.get(column)
                if repr(cell) not in known:
                    known[repr(cell)] = self._fault_of(column, cell, record.footage, frames)
                if fault := known[repr(cell)]:
                    self.faults.setdefault(record.id, []).append(f'"{column}": {fault}')

    def column_faults(self, were_read: bool) -> Iterator[str]:
        """Yields errors about whole columns. `were_read` says that the clips had their frames."""
        for column, labels in self.labels.items():
            source = self.sources.get(column)
            named = {*source.names, *(source.labels or ())} if source else set()
            if self._coverage[column].matches_nothing:
                yield f'"{column}" {NO_MATCH}'
            elif were_read and not labels and not self.faults:
                yield f'"{column}" gives no frame a finding'
            elif labels and (unknown := named - {*labels, *(source.classes if source else ())}):
                yield f'"{column}" has no label {some_of(unknown)}, which the model\'s config names'

    def _fault_of(
        self, column: str, cell: Any, footage: Footage, frames: Sequence[Frame] | None
    ) -> str | None:
        source = self.sources.get(column)
        # Without a model, the classes' names may be in a config that is not known here.
        names = source.class_names if source else ClassNames(are_needed=False)
        try:
            self._coverage[column].covers(cell, footage)
            found = [] if frames is None else read_cell(cell, frames, names)
        except UserError as error:
            return str(error)
        with self._lock:
            self.labels[column].update(each.label for own in found for each in own or ())
            self.unknown[column] += found.count(None)
        return None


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
