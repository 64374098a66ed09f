"""Finds each input among the journal's recordings, by its name or, once it has moved, its bytes."""

import json
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from hopmm.labelling.inputs import Inputs, Recording
from hopmm.labelling.journal import FIRST_VERSION_UNTIL, Entry, Journal
from hopmm.media import Footage
from hopmm.media.archives import content_digests, file_version
from hopmm.readers import Record
from hopmm.readers.digests import changed_since, digest_of, files_digest, first_row_digest, stamp_of
from hopmm.readers.frame_labels import FRAME_LABELS
from hopmm.structures.context import select_columns


def enter_recordings(
    inputs: Inputs, journal: Journal, model: Any, folder: Path
) -> list[tuple[Recording, float | None]]:
    """Returns each recording under the journal's name for it, with its video's length if known.

    A recording keeps its first name, from which its rows' ids are made. `folder` is the output's.
    """
    known, version_of = journal.entries(), cache(file_version)
    versions = [_Versions(each, model, version_of) for each in inputs.recordings]
    earlier = {entry.alias: entry for entry in known}
    entries = [earlier.get(each.name) for each in inputs.recordings]
    _add_contents(versions, entries)
    named = {each.name for each in inputs.recordings}
    absent = [entry for entry in known if entry.alias not in named]
    # A table's output has only its rows. Other files stay in it, so a copy gets rows of its own.
    gone = [e for e in absent if inputs.table or not os.path.exists(folder / str(e.file))]
    found = list(_with_moved(entries, versions, gone))
    if moved := sum(
        own is None and now is not None for own, now in zip(entries, found, strict=True)
    ):
        inputs.notes.append(f'{moved} file(s) or row(s) have moved, and keep their answers')

    taken, written, entered = {e.name for e in known}, journal.note(FIRST_VERSION_UNTIL), []
    for place, (each, own, entry) in enumerate(
        zip(inputs.recordings, versions, found, strict=True)
    ):
        name = entry.name if entry else each.name
        while entry is None and name in taken:  # by a recording that has moved away from there
            name += '+'
        now = Entry(name, each.name, each.file, own.version, own.content, own.context)
        is_same = entry is not None and own.is_same_as(entry, written)
        seconds = journal.enter(
            now, each.columns, is_same, model.list_choices, place * bool(inputs.table)
        )
        entered.append((each._replace(name=name), seconds))
    if inputs.table:
        journal.list_only(each.name for each, _ in entered)
    return entered


class _Versions:
    """The digests of a recording, of which `Entry` explains the meanings."""

    content: str | None = None

    def __init__(self, recording: Recording, model: Any, version_of: Any) -> None:
        columns = None if model.columns_read is None else {*model.columns_read, FRAME_LABELS}
        fields = select_columns(recording.record.fields, columns)
        self.record, self._is_cut = recording.record._replace(fields=fields), recording.is_cut
        self._clip = model.clip_settings(bool(self.record.footage.cameras))
        read = [self._is_cut, dict(fields), *self._clip]
        self.version = digest_of([files_digest(self.record, version_of), *read])
        self.context = digest_of([files_digest(self.record, lambda frame: None), *read])

    def is_same_as(self, entry: Entry, first_version_until: int | None) -> bool:
        is_copy = self.content and (self.content, self.context) == (entry.content, entry.context)
        if is_copy or entry.version == self.version:
            return True
        if self._clip or not first_version_until or entry.version != self._first_version():
            return False
        # That version has the footage's times, but not those of the files in a folder.
        return not changed_since(self.record._replace(footage=Footage()), first_version_until)

    def _first_version(self) -> str:
        """Returns `version` as version 1 of the journal stored it."""
        read = first_row_digest(self.record) if self.record.fields else None
        return json.dumps([list(map(stamp_of, self.record.footage.files)), self._is_cut, read])


def _add_contents(versions: Sequence[_Versions], entries: Sequence[Entry | None]) -> None:
    """Reads only the files whose size or time is new to the journal."""
    for own, entry in zip(versions, entries, strict=True):
        own.content = entry.content if entry and entry.version == own.version else None
    unread = [own for own in versions if own.content is None]
    digests = content_digests(file for own in unread for file in own.record.footage.files)
    for own in unread:
        own.content = _content_of(own.record, digests)


def _content_of(record: Record, digests: dict[str, str | None]) -> str | None:
    files = [digests[file] for file in record.footage.files]
    asks = record.footage[2:], record.question, record.history
    return digest_of([files, *asks], digits=32) if all(files) else None


def _with_moved(
    entries: Sequence[Entry | None], versions: Sequence[_Versions], gone: Sequence[Entry]
) -> Iterator[Entry | None]:
    """Pairs the inputs that have no entry with the entries whose files are gone."""
    by_content = defaultdict(list)
    for each in reversed(gone):
        by_content[each.content].append(each)
    for entry, own in zip(entries, versions, strict=True):
        twins = by_content[own.content] if own.content else []
        yield entry or (twins.pop() if twins else None)
