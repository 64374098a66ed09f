"""The choices of a multiple-choice question, and their probabilities in predictions."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from hopmm.errors import UserError
from hopmm.readers.rows import column_name
from hopmm.readers.values import as_items, as_mapping, as_text, is_blank, spelt_list
from hopmm.utils.limits import MAX_CHOICES

CHOICES, YES, NO = 'choices', 'Yes.', 'No.'
# Only what ends a sentence: "50%" is not "50".
FINAL_PUNCTUATION = ' .,;:!?\u2026\u3002\uff01\uff1f'


def standard_form(choice: str) -> str:
    """Spells a choice as the model reads and says it: `yes`, `YES` and `Yes!` are all `Yes.`."""
    words = ' '.join(choice.split()).rstrip(FINAL_PUNCTUATION)
    return f'{words.capitalize()}.' if words else choice


def yes_or_no(answer: str) -> str | None:
    """Returns `YES` or `NO` for an answer such as "No, it is dry.", but None for "No cars."."""
    word = re.match(r'(?i)\s*(yes|no)\s*([.,;:!]|$)', answer)
    return standard_form(word[1]) if word else None


def as_choices(value: Any) -> tuple[str, ...]:
    """Parses choices from a list, a list written as text, or text split by `;`, `|` or newlines."""
    choices = _split(value)
    if len(choices) == 1:
        remedy = 'with ; between them' if isinstance(value, str) else 'each on its own'
        raise UserError(f'"choices" has only {choices[0]!r:.70}; give two or more, {remedy}')
    if len(choices) > MAX_CHOICES:
        raise UserError(f'{len(choices)} "choices", and the limit is {MAX_CHOICES}')
    # Each choice also names a column in the output of `hopmm label`.
    names = [column_name(probability_column(standard_form(choice))) for choice in choices]
    if len(set(names)) < len(names):
        twice = choices[names.index(max(names, key=names.count))]
        raise UserError(f'"choices" has {twice!r:.70} twice, ignoring case and the final stop')
    return choices


def _split(value: Any) -> tuple[str, ...]:
    if isinstance(value, str):
        value = spelt_list(value) or list(filter(str.strip, re.split(r'[;|\n]', value)))
    return tuple(as_text(choice, CHOICES) for choice in as_items(value))


def choices_in(cells: Mapping[str, Any]) -> tuple[str, ...]:
    """Returns the choices in a row or in a record's fields. An open question has none."""
    return as_choices(next((v for k, v in cells.items() if column_name(k) == CHOICES), None))


def require_a_choice(answer: str, choices: tuple[str, ...]) -> None:
    if choices and standard_form(answer) not in map(standard_form, choices):
        raise UserError(
            f'the answer {answer!r:.70} is none of its choices ({"; ".join(choices):.200}); '
            f'correct it, or add it to "{CHOICES}"'
        )


def probability_column(choice: str) -> str:
    return f'p_{choice}'


def probabilities_in(cells: Mapping[str, Any]) -> dict[str, float] | None:
    """Reads a prediction's `probabilities`, or its `p_CHOICE` columns.

    The keys of `cells` must have been normalised with `column_name`.
    """
    # Parquet fills in every key that any row has.
    given = {k: v for k, v in as_mapping(cells.get('probabilities')).items() if v is not None}
    if not given and any(key.startswith('p_') for key in cells):
        choices = _split(cells.get(CHOICES))
        given = {choice: cells.get(column_name(probability_column(choice))) for choice in choices}
    if all(map(is_blank, given.values())):
        return None
    found = {choice: _as_probability(choice, value) for choice, value in given.items()}
    if abs(sum(found.values()) - 1) > 0.01 * len(found):  # a spreadsheet may have rounded them
        raise UserError(f'the probabilities sum to {sum(found.values()):g}, not 1')
    return found


def _as_probability(choice: str, value: Any) -> float:
    with suppress(TypeError, ValueError):
        if 0 <= (number := float(str(value).replace(',', '.'))) <= 1:
            return number
    raise UserError(f'the probability of {choice!r:.70} must be from 0 to 1, not {value!r:.70}')
