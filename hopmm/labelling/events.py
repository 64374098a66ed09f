"""Merges neighbouring windows that have the same answer into events."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

from hopmm.errors import UserError
from hopmm.labelling.corrections import Label
from hopmm.readers.choices import NO, YES, standard_form, yes_or_no
from hopmm.readers.labels import FILE, FORMAT_VERSION, LABELLED_BY
from hopmm.readers.rows import read_rows
from hopmm.readers.rows.writing import Table, check_row_count, writer_for
from hopmm.readers.table import relative_path
from hopmm.utils.files import atomic_path

_PEAK = 'peak_confidence'
_COLUMNS = (
    *(FILE, 'start', 'end', 'question', 'answer', _PEAK, 'mean_confidence'),
    *('windows', 'checked_windows', LABELLED_BY, 'format_version'),
)


@dataclass
class Event:
    """A span of a video in which a question has one answer. An image is an event of its own."""

    file: str
    start: float | None
    end: float | None
    question: str
    answer: str
    windows: int = 0
    checked_windows: int = 0
    confidences: list[float] = field(default_factory=list)

    @property
    def peak(self) -> float | None:
        return max(self.confidences, default=None)


def find_events(labels: Iterable[Label], threshold: float | None, gap: float) -> list[Event]:
    """Returns the events by file and time. See `hopmm.apis.search.search` for the arguments."""
    tracks: dict[tuple, list[Label]] = defaultdict(list)
    for label in labels:
        tracks[label.footage.video or label.id, label.question].append(label)
    events = [event for track in tracks.values() for event in _merge(track, threshold, gap)]
    return sorted(events, key=lambda event: (event.file, event.start or 0))


def refuse_other_table(path: Path) -> None:
    """Keeps a mistyped command from replacing a person's corrections."""
    first = next(read_rows(path), None) if path.exists() else None
    if first and _PEAK not in first.cells:
        raise UserError(f'{path} exists, and is no table of events; name another file')


def write_events(path: Path, events: list[Event], labelled_by: str) -> None:
    folder = os.path.realpath(path.parent)

    def rows() -> Iterator[dict[str, Any]]:
        for e in events:
            mean = round(fmean(e.confidences), 6) if e.confidences else None
            file = e.file and relative_path(e.file, folder)
            cells = file, e.start, e.end, e.question, e.answer, e.peak, mean, e.windows
            # Marked as a model's, so that training does not take an event for a checked answer.
            marks = e.checked_windows, labelled_by, FORMAT_VERSION
            yield dict(zip(_COLUMNS, (*cells, *marks), strict=True))

    check_row_count(path, len(events))
    with atomic_path(path) as draft:
        writer_for(path)(draft, Table(_COLUMNS, rows, text_columns=('question', 'answer')))


def _merge(track: list[Label], threshold: float | None, gap: float) -> list[Event]:
    """No event of another answer bridges or overlaps a window that a person has checked."""
    events: list[Event] = []
    latest: dict[str, Event] = {}  # by answer
    checked_answer, checked_until = '', 0.0
    for label in sorted(track, key=lambda label: (label.footage.start or 0, not label.is_checked)):
        answer, confidence = _finding_in(label, threshold)
        key, start, end = standard_form(answer), label.footage.start, label.footage.end
        if start is not None and end is not None:
            if label.is_checked:
                for other in [latest.pop(each) for each in list(latest) if each != key]:
                    other.end = min(other.end or start, start)
                checked_answer, checked_until = key, end
            elif key != checked_answer and (start := max(start, checked_until)) >= end:
                continue
        if not answer:
            continue
        event = latest.get(key)
        if event is None or round((start or 0) - (event.end or 0), 3) > gap:
            file = next(iter(label.footage.files), '')
            events.append(event := Event(file, start, end, label.question, answer))
        latest[key] = event
        event.end = end and max(event.end or 0, end)
        event.windows += 1
        event.checked_windows += label.is_checked
        event.confidences += [] if confidence is None else [confidence]
    return [event for event in events if event.end is None or (event.start or 0) < event.end]


def _finding_in(label: Label, threshold: float | None) -> tuple[str, float | None]:
    """Returns the answer with which a window is in an event, or an empty one."""
    answer, confidence = label.answer, label.confidence
    spellings = {standard_form(choice): choice for choice in label.choices}
    if spellings.keys() == {YES, NO}:
        is_yes = threshold is not None or answer == spellings[YES]
        answer, confidence = spellings[YES] if is_yes else '', label.yes_probability
    elif spellings and answer not in label.choices:
        return '', None
    elif not spellings and (word := yes_or_no(answer)):
        answer = YES if word == YES else ''
    if threshold is None or not answer:
        return answer, confidence
    if confidence is None:
        raise UserError(f'--threshold needs probabilities, and the row {label.id} has none')
    return answer if confidence >= threshold else '', confidence
