"""Detects a file's format, and runs the checks that all formats share."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from itertools import chain, islice
from pathlib import Path
from typing import Any

from hopmm.errors import UserError
from hopmm.media import Footage
from hopmm.media.archives import file_exists
from hopmm.readers.bddx import read_bddx
from hopmm.readers.chat_keys import TURN_KEYS, check_verdicts, is_given
from hopmm.readers.choices import choices_in, require_a_choice
from hopmm.readers.conversations import read_conversations
from hopmm.readers.drama import read_drama
from hopmm.readers.drivelm import read_drivelm
from hopmm.readers.findings.cells import holds_findings, is_findings_column, locate_files
from hopmm.readers.labels import FILE, FRAME_COLUMNS, is_labels, is_unchecked, version_in
from hopmm.readers.lingoqa import from_spreadsheet, read_lingoqa
from hopmm.readers.record import Entries, Problem, Record, RowFile
from hopmm.readers.rows import column_name, is_spreadsheet, is_workbook, read_rows
from hopmm.readers.table import read_table

NO_FRAMES = 'no row has "images" or "video"; for text only, add an empty "images"'
UNCHECKED = 'model-labelled rows left out, since they are neither edited nor ticked in "checked"'


FORMATS: dict[str, Callable[[RowFile], Entries]] = {
    'table': read_table,
    'llava': read_conversations,
    'messages': read_conversations,
    'lingoqa': read_lingoqa,
    'drama': read_drama,
    'bddx': read_bddx,
    'drivelm': read_drivelm,
}
"""The reader of each format. A plugin may add its own, which users then select with `format`."""


class RecordFile(RowFile):
    """Reads a file of questions in any supported format, as a stream of `Record`s.

    The rows are consumed as they are read, so call `records` or `entries` only once.

    Args:
        path: A JSON, JSON Lines, CSV, TSV, Excel or parquet file.
        format: A name from `FORMATS`, such as `table` or `llava`. By default it is detected from
            the first row.
        media_root: The folder that relative paths start from. By default it is the file's folder.
        split: The part of the file to read: one of BDD-X's lists, `train`, `val` or `test` for
            DRAMA, or the name of a workbook's sheet.
        encoding: The encoding of a text file, such as `cp1251`. By default it is detected.
        needs_questions: If false, a table may list only images or videos. The questions of its
            records are then empty.
        model_labels: If true, all rows of an output of `hopmm label` are read. By default, those
            whose answer is neither edited nor ticked in `checked` are left out.

    Examples:
        >>> from hopmm.readers import RecordFile
        >>> file = RecordFile('train.jsonl')
        >>> file.format
        'table'
        >>> bad_rows = []
        >>> records = list(file.records(max_bad_rows=10, skipped=bad_rows))
        >>> len(records), bad_rows
        (6, [])
    """

    def __init__(
        self,
        path: str | os.PathLike,
        format: str | None = None,
        media_root: str | os.PathLike | None = None,
        split: str | None = None,
        encoding: str | None = None,
        needs_questions: bool = True,
        model_labels: bool = False,
    ) -> None:
        self.path, self.model_labels = _match_case(Path(path)), model_labels
        if media_root is not None and not os.path.isdir(media_root):
            raise UserError(f'{self.path}: its media_root {media_root} is no folder')
        notes: Counter[str] = Counter()
        key_columns = () if needs_questions else (*FRAME_COLUMNS, FILE)
        rows = read_rows(self.path, split, encoding, notes, key_columns)
        head = list(islice(rows, 20))
        if not head:
            raise UserError(f'{self.path}: the file has no rows')
        first = next((row.cells for row in head if row.cells), {})
        self.format = format or _detect(first, is_spreadsheet(self.path))
        if self.format not in FORMATS:
            raise UserError(f'unknown format {format!r}; the formats are {", ".join(FORMATS)}')
        is_bddx_csv = self.format == 'bddx' and is_spreadsheet(self.path)
        if split and not (is_bddx_csv or self.format == 'drama' or is_workbook(self.path)):
            raise UserError(f'{self.path} has no parts for `split`; see `hopmm data split`')
        root = os.fspath(self.path.parent if media_root is None else media_root)
        super().__init__(
            self.path, chain(head, rows), root, split, notes, needs_questions=needs_questions
        )
        is_numbered = self.format in ('table', 'llava', 'messages')
        self.has_ids = not is_numbered or 'id' in map(column_name, first)
        """False if the records' ids are only the rows' positions."""

    def entries(self, needs_files: bool = True, needs_answers: bool = True) -> Entries:
        """Reads the file, and reports bad rows instead of raising an error for them.

        Args:
            needs_files: Whether a row is bad if one of its images or its video does not exist.
                If true, a table with no column for frames also raises a `UserError` at its end.
            needs_answers: Whether a row is bad if it has no answer.

        Returns:
            An iterator with a `Record` for each question and a `Problem` for each bad row, in the
                file's order.

        Raises:
            UserError: If the file holds only a model's unchecked labels.
        """
        used_ids: set[int] = set()  # hashes take half the memory
        found: set[Footage] = set()
        kept_id = None
        for entry in self._without_unchecked(FORMATS[self.format](self)):
            if isinstance(entry, Problem):
                yield entry
                continue
            if entry.fields:
                fields = locate_files(entry.fields, self.media_root, entry.footage.images)
                entry = entry._replace(fields=fields)
                self._note_unread_findings(entry.fields)
            cause = None
            if (id_hash := hash(entry.id)) in used_ids:
                cause = f'the id {entry.id!r} is already used above'
            elif needs_answers and not entry.references:
                cause = '"answer" is missing'
            elif needs_files and entry.footage not in found:
                cause = missing_file(entry.footage)
                found.update([] if cause else [entry.footage])
            if cause is None and entry.fields and entry.references and self.uses_answers:
                cause = self._fault_of_answer(entry.references[0], dict(entry.fields))
            if cause is None and entry.follows not in (None, kept_id):
                cause = 'the turn before it is bad'
            used_ids.add(id_hash)
            kept_id = None if cause else entry.id
            yield Problem(entry.origin, cause) if cause else entry
        # A corrected copy of a row may stand beside its unchecked original.
        self.unchecked_ids -= {i for i in self.unchecked_ids if hash(i) in used_ids}
        if needs_files:
            self.require_frames()

    def _without_unchecked(self, entries: Entries) -> Entries:
        has_others = False
        for entry in entries:
            if isinstance(entry, Record) and entry.fields and not self.model_labels:
                try:
                    if is_unchecked(entry):
                        self.unchecked_ids.add(entry.id)
                        self.notes[UNCHECKED] += 1
                        continue
                except UserError as error:
                    entry = Problem(entry.origin, str(error))
            has_others = True
            yield entry
        if self.unchecked_ids and not has_others:
            raise UserError(
                f'{self.path}: all {self.notes[UNCHECKED]} rows are model-labelled and '
                'unchecked; correct the wrong answers and write x under "checked" beside the right '
                "ones, or give --model-labels to use the model's answers as they are"
            )

    def _fault_of_answer(self, answer: str, fields: dict[str, Any]) -> str | None:
        try:
            check_verdicts(fields, in_table=True)
            require_a_choice(answer, choices_in(fields))
        except UserError as error:
            if not (is_labels(fields) and version_in(fields) == 1):
                return str(error)
            note = 'labels of format 1 that are used, though marked as bad or outside their choices'
            self.notes[note] += 1
        return None

    def _note_unread_findings(self, fields: Mapping[str, Any]) -> None:
        """Counts the cells that hold no findings. Each may be a mistyped folder or free text."""
        for key in filter(is_findings_column, fields):
            if is_given(fields[key]) and not holds_findings(key, fields[key]):
                note = f'rows whose "{key}" is no list, folder or .json, .txt or .png file'
                self.notes[note] += 1

    def require_frames(self) -> None:
        """Refuses a table that has no column for frames. Call it after the file has been read.

        Without this check, a misnamed column would turn every row into a text-only question.
        """
        if self.lacks_frames:
            raise UserError(f'{self.path}: {NO_FRAMES}')

    def records(
        self, max_bad_rows: int = 0, skipped: list[Problem] | None = None, **needs: bool
    ) -> Iterator[Record]:
        """Reads the good rows, and skips a limited number of bad ones.

        Args:
            max_bad_rows: How many bad rows may be skipped.
            skipped: A list to which the `Problem` of each bad row is appended.
            **needs: `needs_files` and `needs_answers`, as in `entries`.

        Yields:
            A record for each question, in the file's order.

        Raises:
            UserError: If more than `max_bad_rows` rows are bad, or if no row is usable.
        """
        skipped = [] if skipped is None else skipped
        is_empty = True
        for entry in self.entries(**needs):
            if isinstance(entry, Record):
                is_empty = False
                yield entry
                continue
            skipped.append(entry)
            if len(skipped) > max_bad_rows:
                over = f' (bad row {len(skipped)}, and max_bad_rows is {max_bad_rows})'
                raise UserError(f'{entry}{over if max_bad_rows else ""}')
        if is_empty:
            raise UserError(f'{self.path}: the file has no usable rows')


def read_records(
    path: str | os.PathLike, needs_files: bool = True, needs_answers: bool = True, **options: Any
) -> list[Record]:
    """Reads all the questions in a file.

    Args:
        path: A file in any format that `RecordFile` reads.
        needs_files: Whether every image and video must exist.
        needs_answers: Whether every row must have an answer.
        **options: Further arguments of `RecordFile`, such as `format` and `media_root`.

    Returns:
        A record for each question, in the file's order.

    Raises:
        UserError: If a row is bad. The message names the first such row.
    """
    file = RecordFile(path, **options)
    return list(file.records(needs_files=needs_files, needs_answers=needs_answers))


def _detect(cells: dict[str, Any], spreadsheet: bool) -> str:
    names = set(map(column_name, cells))
    if 'input.video' in names:
        return 'bddx'
    if 's3_fileurl' in names:
        return 'drama'
    # An empty cell must not count as a list of LingoQA frames.
    images = from_spreadsheet(cells).get('images') or None if spreadsheet else cells.get('images')
    in_images = isinstance(images, list) and all(str(x).startswith('images/') for x in images)
    if in_images and names >= {'question_id', 'segment_id'} and 'id' not in names:
        return 'lingoqa'
    if any(isinstance(value, dict) and 'key_frames' in value for value in cells.values()):
        return 'drivelm'
    if 'question' in names or names.isdisjoint(TURN_KEYS):
        return 'table'
    if 'messages' in names:
        return 'messages'
    turns = cells.get('conversations')
    video = cells.get('video') or cells.get('image')
    # DriveGPT4's rows name no file: their frames follow from the id, or from `idx_list`.
    is_bddx = 'bddx' in str(video).lower() if video else '<video>' in str(turns)
    if cells.get('idx_list') and not cells.get('video') and '<video>' in str(turns):
        return 'bddx'
    return 'bddx' if is_bddx and isinstance(turns, list) and len(turns) >= 4 else 'llava'


def missing_file(footage: Footage) -> str | None:
    for path in footage.files:
        if not file_exists(path):
            kind = 'image' if footage.video is None else 'video'
            return f"no {kind} {path}; relative paths start at media_root, or the file's folder"
    return None


def _match_case(path: Path) -> Path:
    """Copies of LingoQA differ in the case of their folders."""
    if not path.parent.exists() and path.parent.parent.is_dir():
        for folder in path.parent.parent.iterdir():
            if folder.name.lower() == path.parent.name.lower():
                return folder / path.name
    return path
