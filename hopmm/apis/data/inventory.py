"""Reads a file of questions with its frames and findings, and collects all that is wrong."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from threading import Lock
from typing import Any

from tqdm import tqdm

from hopmm.errors import UserError, import_extra, some_of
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


class _FindingsCheck:
    """Checks the `findings` and `findings_NAME` columns in use, and any that the model reads."""

    def __init__(self, records: Sequence[Record], model: Any) -> None:
        self.sources: dict[str, Any] = {}
        if model is not None:
            from hopmm.models.sources.column import column_sources

            self.sources = {column_name(source.column): source for source in column_sources(model)}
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


class Inventory:
    """The contents of a data file. A row with bad frames is both a record and a problem."""

    def __init__(
        self, file: RecordFile, sampling: VideoSampling, decode: bool, model: Any = None
    ) -> None:
        entries = list(file.entries(needs_files=False, needs_answers=False))
        self.records = [entry for entry in entries if isinstance(entry, Record)]
        self.frames: dict[Footage, list[str]] = {}
        """Identifiers for each good clip's frames: their pixel hashes, or else their paths."""
        self.media_notes: dict[str, set[str]] = defaultdict(set)
        """For each kind of note from decoding, the images and videos that it applies to."""
        findings = _FindingsCheck(self.records, model)
        faults = self._inspect_clips(sampling, decode, findings)
        self.labels = sum(findings.labels.values(), Counter[str]())
        """How many findings the rows give of each label."""
        is_labelled = any(record.references for record in self.records)
        if self.records and not is_labelled:
            file.notes['questions without answers, which can only be answered'] = len(self.records)
        for column, count in (+findings.unknown).items():
            file.notes[f'frames with no file or time in "{column}", and so no text'] = count

        def causes_of(entry: Record | Problem) -> list[str | None]:
            if isinstance(entry, Problem):
                return [entry.cause]
            unanswered = '"answer" is missing' if is_labelled and not entry.references else None
            return [unanswered, faults.get(entry.footage), *findings.faults.get(entry.id, ())]

        of_file = list(findings.column_faults(decode)) if self.frames else []
        of_file += [NO_FRAMES] * file.lacks_frames + ['the file has no usable rows'] * (not entries)
        problems = [Problem(x.origin, cause) for x in entries for cause in causes_of(x) if cause]
        problems += [Problem(str(file.path), cause) for cause in of_file]
        self.problems = list(dict.fromkeys(problems))

    def _inspect_clips(
        self, sampling: VideoSampling, decode: bool, findings: _FindingsCheck
    ) -> dict[Footage, str]:
        """Fills in `frames` and `media_notes`, and returns the bad clips' errors."""
        clips: dict[Footage, list[Record]] = defaultdict(list)
        for record in self.records:
            clips[record.footage].append(record)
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
        for kind, name in sorted(noted):
            self.media_notes[kind].add(name)
        self.frames = {clip: names for clip, names in found.items() if isinstance(names, list)}
        return {clip: fault for clip, fault in found.items() if isinstance(fault, str)}
