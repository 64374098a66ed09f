"""The questions that are asked of all the footage."""

import os
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from hopmm.errors import HopmmWarning, UserError
from hopmm.readers.choices import CHOICES, as_choices
from hopmm.readers.rows import Row, column_name, read_rows
from hopmm.readers.rows.text import lines_of, read_text
from hopmm.readers.values import as_text, is_blank

_HEADER = re.compile(r'(?i)\s*"?question"?\s*([,;]|$)')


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
    try:
        if row.fault:
            raise UserError(row.fault)
        for name in cells.keys() & {'choice', 'options', 'answers'}:
            if not is_blank(cells[name]) and CHOICES not in cells:
                raise UserError(f'"{name}" is not read; name the column "{CHOICES}"')
        return Question(as_text(cells.get('question'), 'question'), as_choices(cells.get(CHOICES)))
    except UserError as error:
        raise UserError(f'{row.origin}: {error}') from error
