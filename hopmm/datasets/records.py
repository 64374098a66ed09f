"""A record is what a reader gives for one sample: a `Sample`'s fields, with `images` as paths."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from hopmm.errors import UserError
from hopmm.structures import Frame, Sample

Record = dict[str, Any]

_SAMPLE_FIELDS = [field.name for field in fields(Sample)]


def to_sample(record: Record) -> Sample:
    """The sample of a record whose `frames` are loaded."""
    return Sample(**{key: record[key] for key in _SAMPLE_FIELDS if key in record})


def to_outline(record: Record) -> Sample:
    """The sample with blanks for its frames, to measure it without reading a file."""
    return to_sample({**record, 'frames': [Frame.blank()] * len(record['images'])})


def as_text(value: Any, name: str) -> str:
    """Text without outer spaces. A whole number is text too; other values have no one spelling."""
    if isinstance(value, int) and not isinstance(value, bool):
        return str(value)
    if value is None:
        raise UserError(f'"{name}" is missing')
    if not isinstance(value, str):
        raise UserError(f'"{name}" must be text in quotes, not {value!r:.60}')
    if not value.strip():
        raise UserError(f'"{name}" is empty')
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise UserError(f'"{name}" holds a broken character at position {error.start}') from error
    return value.strip()


def as_history(turns: Any) -> list[tuple[str, str]]:
    """Earlier turns, each a (question, answer) pair or a dict with those two keys."""
    history = []
    for turn in turns if isinstance(turns, list | tuple) else [turns] if turns else []:
        pair: Any = (
            (turn.get('question'), turn.get('answer')) if isinstance(turn, Mapping) else turn
        )
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise UserError(f'"history" must list [question, answer] pairs, not {turn!r:.60}')
        question, answer = pair
        # A model's own earlier answer may be empty.
        answer = '' if answer == '' else as_text(answer, 'history')
        history.append((as_text(question, 'history'), answer))
    return history
