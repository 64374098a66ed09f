"""Finds each input among the journal's recordings, by its name or, once it has moved, its bytes."""

import json
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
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
    inputs: Inputs, journal: Journal, model: Any
) -> list[tuple[Recording, float | None]]:
    """Returns each recording under the journal's name for it, with its video's length if known.

    A recording keeps its first name, from which its rows' ids are made.
    """
    known, version_of = journal.entries(), cache(file_version)
    columns = None if model.columns_read is None else {*model.columns_read, FRAME_LABELS}
    versions = [_Versions(each, model, columns, version_of) for each in inputs.recordings]
    by_alias = {entry.alias: entry for entry in known}
    namesakes = [by_alias.get(each.name) for each in inputs.recordings]
    _add_contents(versions, namesakes)
    found = _match(known, namesakes, versions)
    for replaced in {*filter(None, namesakes)}.difference(found):
        journal.forget(replaced.name)  # another recording has moved into its place
    if moved := sum(now not in (None, own) for own, now in zip(namesakes, found, strict=True)):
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

    def __init__(
        self, recording: Recording, model: Any, columns: set[str] | None, version_of: Any
    ) -> None:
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
    _, _, *stretch_and_labels = record.footage
    asks = stretch_and_labels, record.question, record.history
    return digest_of([files, *asks], digits=32) if all(files) else None


def _match(
    known: Sequence[Entry], namesakes: Sequence[Entry | None], versions: Sequence[_Versions]
) -> list[Entry | None]:
    """Gives each input the entry with its name and content, else its content, else its name."""
    found = [
        entry if entry and entry.content in (None, own.content) else None
        for entry, own in zip(namesakes, versions, strict=True)
    ]
    free, in_place = defaultdict(list), set(found)
    for each in reversed(known):
        if each.content and each not in in_place:
            free[each.content].append(each)
    for number, own in enumerate(versions):
        if found[number] is None and (twins := free.get(own.content or '')):
            found[number] = twins.pop()
    claimed = set(found)
    return [
        entry or (None if namesake in claimed else namesake)
        for entry, namesake in zip(found, namesakes, strict=True)
    ]
