"""What is to be labelled: the questions, and the files under some folders or a table's rows."""

import os
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from hopmm.errors import HopmmWarning, UserError, import_extra, naming, some_of
from hopmm.media import Footage
from hopmm.media.archives import content_digests, files_under
from hopmm.media.footage import is_image, is_video
from hopmm.readers import Problem, Record, RecordFile
from hopmm.readers.choices import CHOICES, as_choices, choices_in
from hopmm.readers.digests import digest_of
from hopmm.readers.rows import Row, column_name, read_rows
from hopmm.readers.rows.text import lines_of, read_text
from hopmm.readers.table import relative_path, to_row
from hopmm.readers.values import as_text, is_blank

_HEADER = re.compile(r'(?i)\s*"?question"?\s*([,;]|$)')
_REPLACED = {'question', 'start', 'end', CHOICES}


class Question(NamedTuple):
    text: str
    choices: tuple[str, ...] = ()
    """Empty for a free answer."""

    def or_with(self, choices: tuple[str, ...]) -> 'Question':
        """Returns the question with these choices, unless it already has its own."""
        return self if self.choices else Question(self.text, choices)


def as_questions(texts: Iterable[Any]) -> list[Question]:
    """Validates the questions. Each is a text, or a pair of a text and its choices."""
    pairs = [each if isinstance(each, list | tuple) else (each, ()) for each in texts]
    questions = [Question(as_text(t, 'question'), as_choices(own)) for t, own in pairs]
    for text, count in Counter(question.text for question in questions).items():
        if os.path.isfile(text):
            raise UserError(f'{text} is a file; give it as --questions, or in Python as a Path')
        if count > 1:
            raise UserError(f'the question {text!r:.70} is given twice')
    return questions


def read_questions(path: Path, encoding: str | None = None) -> list[Question]:
    """A table with `question` and perhaps `choices`, or a .txt file with a question a line."""
    notes: Counter[str] = Counter()
    questions = list(map(_question_in, _rows_of(path, encoding, notes)))
    for note in notes:
        warnings.warn(f'{path}: a {note} with --encoding', HopmmWarning, stacklevel=1)
    if not questions:
        raise UserError(f'{path}: the file has no questions')
    return questions


class Recording(NamedTuple):
    """A video, an image, or a table's row."""

    name: str
    """An identifier that stays the same from run to run, until its files move."""
    record: Record
    questions: Sequence[Question]
    is_cut: bool
    """Whether it is cut into windows. Otherwise it is one clip."""
    file: str | None
    """The path of its first file, relative to the output's folder."""
    columns: Mapping[str, Any] = {}
    """The row's own columns, if it comes from a table."""


@dataclass
class Inputs:
    recordings: list[Recording] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    table: str | None = None
    """The path of the input table, relative to the output's folder."""
    table_digest: str | None = None


def find_inputs(
    paths: Sequence[str],
    questions: Sequence[Question],
    choices: tuple[str, ...],
    out: Path,
    cuts_all: bool,
    reading: Mapping[str, Any],
) -> Inputs:
    """Lists the recordings in `paths`, which are folders and files of footage, or one table."""
    for path in paths:
        if not os.path.exists(path):
            raise UserError(f'{path}: no such file or folder')
    folder = os.path.realpath(out.parent)
    if len(paths) == 1 and _is_table(paths[0]):
        inputs = _find_rows(paths[0], questions, choices, folder, cuts_all, reading)
    else:
        inputs = find_files(paths, [each.or_with(choices) for each in questions], folder)
    if any(recording.record.footage.video for recording in inputs.recordings):
        # Fail now, or every video would be reported as a bad file.
        import_extra('av', 'video', 'reading a video')
    return inputs


def find_files(paths: Sequence[str], questions: Sequence[Question], folder: str) -> Inputs:
    """Finds the videos and images under `paths`, named relative to the output's `folder`."""
    if not questions:
        raise UserError('give the questions with -q or --questions')
    inputs, found, others = Inputs(), dict[str, str](), Counter[str]()

    def note(error: OSError) -> None:
        inputs.problems.append(Problem(error.filename, str(error.strerror)))

    for path in paths:
        if _is_table(path):
            raise UserError(f'{path} is no folder, video or image, and a table must be given alone')
        for file in files_under(path, note) if os.path.isdir(path) else [path]:
            if not is_video(file) and not is_image(file):
                others[Path(file).suffix.lower() or 'no suffix'] += 1
            elif not os.path.isfile(file):
                inputs.problems.append(Problem(file, 'it is a broken link, or no plain file'))
            elif not _survives_a_table(name := relative_path(file, folder)):
                inputs.problems.append(Problem(file, 'a table cannot hold its name; rename it'))
            else:
                found.setdefault(name, file)
    for name, file in sorted(found.items()):
        record = Record('', file, Footage.of([file]), '', ())
        inputs.recordings.append(Recording(name, record, questions, is_video(file), name))
    if others:
        inputs.notes.append(f'{others.total()} other files are not read: {some_of(others, 10)}')
    if not inputs.recordings and not inputs.problems:
        raise UserError('; '.join([f'no videos or images in {some_of(paths)}', *inputs.notes]))
    return inputs


def _is_table(path: str) -> bool:
    return not (os.path.isdir(path) or is_video(path) or is_image(path))


def _find_rows(
    path: str,
    questions: Sequence[Question],
    choices: tuple[str, ...],
    folder: str,
    cuts_all: bool,
    reading: Mapping[str, Any],
) -> Inputs:
    """Reads a table. A row with a question or a start stays one clip, unless `cuts_all`."""
    file = RecordFile(path, **{**reading, 'needs_questions': False, 'model_labels': True})
    inputs, repeats = Inputs(table=relative_path(path, folder)), Counter[str]()
    inputs.table_digest, has_questions = content_digests([path])[path], bool(questions)
    for record in file.entries(needs_answers=False):
        if isinstance(record, Problem):
            inputs.problems.append(record)
            continue
        if record.question and questions:
            raise UserError(f'{record.origin} has its own question; drop the column, or give none')
        has_questions |= bool(record.question)
        try:
            asked = _questions_about(record, questions, choices)
        except UserError as error:
            inputs.problems.append(Problem(record.origin, str(error)))
            continue
        footage, row = record.footage, to_row(record, folder)
        files = [relative_path(each, folder) for each in footage.files]
        # The name ignores the row's id and position, so that rows can be added and reordered.
        name = digest_of([files, footage[2:], record.question, record.history], 24)
        repeats[name] += 1
        is_clip = record.question or footage.start is not None
        recording = Recording(
            f'{name}-{repeats[name]}',
            record,
            asked,
            is_cut=footage.video is not None and (cuts_all or not is_clip),
            file=files[0] if files else None,
            columns={key: row[key] for key in row if column_name(key) not in _REPLACED},
        )
        inputs.recordings.append(recording)
    if inputs.problems and not inputs.recordings:
        remedy = '' if has_questions else '; questions may also come from -q or --questions'
        raise UserError(f'no row can be labelled. {inputs.problems[0]}{remedy}')
    inputs.notes += [f'{path}: {count} {note}' for note, count in file.notes.items()]
    return inputs


def _rows_of(path: Path, encoding: str | None, notes: Counter[str]) -> Iterator[Row]:
    if path.suffix.lower() == '.txt' and path.is_file():
        lines = list(lines_of(read_text(path, encoding, notes)))
        # Excel saves a table as .txt too, with tabs, or with a header alone.
        if not any('\t' in line.strip() or _HEADER.match(line) for line in lines):
            numbered = ((n, line) for n, line in enumerate(lines, start=1) if line.strip())
            return (Row(f'{path}, line {n}', {'question': line}) for n, line in numbered)
    return read_rows(path, None, encoding, notes, key_columns=['question'])


def _question_in(row: Row) -> Question:
    cells = {column_name(key): value for key, value in row.cells.items()}
    with naming(row.origin):
        if row.fault:
            raise UserError(row.fault)
        for name in cells.keys() & {'choice', 'options', 'answers'}:
            if not is_blank(cells[name]) and CHOICES not in cells:
                raise UserError(f'"{name}" is not read; name the column "{CHOICES}"')
        return Question(as_text(cells.get('question'), 'question'), as_choices(cells.get(CHOICES)))


def _questions_about(
    record: Record, questions: Sequence[Question], choices: tuple[str, ...]
) -> Sequence[Question]:
    if record.follows:
        raise UserError('it is a later turn of a conversation, which `hopmm test --out` answers')
    if not record.question and not questions:
        raise UserError('"question" is missing')
    if not record.question and not record.footage.files:
        raise UserError('it names no video or image')
    offered = choices_in(record.fields) or choices
    return [each.or_with(offered) for each in questions or [Question(record.question)]]


def _survives_a_table(name: str) -> bool:
    """Whether a file name reads back unchanged from a table.

    Tables are UTF-8, and the reader strips spaces and turns backslashes into slashes.
    """
    is_utf8 = name.encode(errors='replace').decode() == name
    return is_utf8 and name == name.strip() and '\\' not in name
