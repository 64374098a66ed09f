"""The hint that tells a table's columns in words. It is not in the paper."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from string import Formatter
from typing import Any

import numpy as np
from torch import nn

from hopmm.errors import UserError, naming
from hopmm.models.hints.base import WordHint
from hopmm.readers.rows import column_name
from hopmm.readers.table import OWN_COLUMNS
from hopmm.readers.values import as_items, as_text, is_blank, spelt_list
from hopmm.registry import HINTS
from hopmm.structures import Context, Features, Sample
from hopmm.structures.context import select_columns

_UNKNOWN = 'unknown'
_THOUSANDS = re.compile(r'[-+]?[1-9]\d{0,2},\d{3}')  # or three decimals, so it is not guessed


@HINTS.register_module()
class ColumnWords(WordHint):
    """A hint in words that fills a template from a table's columns, such as the vehicle's speed.

    The text follows the clip's last frame. If a cell lists one value for each frame, it follows
    every frame. An empty cell is told as `unknown`. The hint has no weights to learn.

    ```python
    model = dict(hints=dict(ego=dict(type='ColumnWords', template='Speed: {speed:.0f} km/h.')))
    ```

    Args:
        text_width: The width of the LLM's embeddings. Injected.
        template: The text, with each column's name in braces. A column with a format, such as
            `.1f`, must hold numbers. Any other may hold text too.
    """

    reads = ('clips', 'fields')
    reads_columns: tuple[str, ...]

    def __init__(self, text_width: int, template: str) -> None:
        super().__init__()
        self.out_width = text_width
        try:
            self.pieces = list(Formatter().parse(template))
            self.reads_columns = tuple(dict.fromkeys(name for _, name, _, _ in self.pieces if name))
            for _, name, spec, conversion in self.pieces:
                format(0.5, (spec or '').removesuffix('d'))
                if name == '' or conversion:
                    raise ValueError('braces hold a column and its format')
                if name and column_name(name) in OWN_COLUMNS:
                    raise ValueError(f'"{name}" is no extra column, so hints cannot read it')
            if not self.reads_columns:
                raise ValueError('it names no column')
        except (ValueError, TypeError) as error:
            raise UserError(
                f"template {template!r}: {error}; write it as 'Speed: {{speed:.0f}} km/h.'"
            ) from error

    @property
    def example_fields(self) -> dict[str, Any]:
        return dict.fromkeys(self.reads_columns, 0)

    def describe(self, features: Features, context: Context) -> list[str]:
        told = []
        for rows in context.rows_by_clip():
            clip = context.clips[rows[0]]
            with naming(clip.origin):
                texts = self.texts(context.fields[rows[0]], len(clip.frames))
            # Where a base merges two frames into one row, that row tells both.
            ends = [context.clips[row].position + 1 for row in rows]
            told += [''.join(texts[start:end]) for start, end in pairwise([0, *ends])]
        return told

    def texts(self, fields: Mapping[str, Any], frames: int) -> list[str]:
        """Returns the text after each of a clip's frames."""
        cells = self.cells(fields)
        for column, values in cells.items():
            if len(values) not in (1, frames):
                raise UserError(
                    f'"{column}" has {len(values)} values for {frames} frame(s); give one value, '
                    'or one for each'
                )
        texts = [self._fill(cells, frame) for frame in range(max(map(len, cells.values())))]
        return [''] * (frames - len(texts)) + texts

    def _fill(self, cells: Mapping[str, list], frame: int) -> str:
        values = {column: own[frame if len(own) > 1 else 0] for column, own in cells.items()}
        return ' ' + ''.join(
            literal + (_spell(values[column], column, spec) if column else '')
            for literal, column, spec, _ in self.pieces
        )

    def cells(self, fields: Mapping[str, Any]) -> dict[str, list]:
        """Returns each column's one value for the clip, or its value for each frame."""
        cells = select_columns(fields, self.reads_columns)
        if missing := next((column for column in self.reads_columns if column not in cells), None):
            raise UserError(
                f'this model needs "{missing}", as a column of the table or as the field '
                f'{missing}=VALUE; the value may be empty'
            )
        return {column: _values_in(cell) for column, cell in cells.items()}


def column_words(model: nn.Module) -> list[ColumnWords]:
    return [module for module in model.modules() if isinstance(module, ColumnWords)]


def check_cells(hints: Sequence[ColumnWords], samples: Iterable[Sample]) -> None:
    """Refuses a cell that a `ColumnWords` cannot tell. The frames may be placeholders."""
    for sample in samples:
        with naming(sample.origin):
            for hint in hints if sample.frames else ():
                hint.texts(sample.fields, len(sample.frames))


def _values_in(cell: Any) -> list:
    if not isinstance(cell, str):
        return as_items(cell) or [None]
    if (listed := spelt_list(cell)) is not None:
        return listed or [None]
    if cell.lstrip().startswith('['):  # with a bare nan or null, or as NumPy prints an array
        items = cell.strip('[] \n').split(next((mark for mark in ';,' if mark in cell), None))
        return [item.strip(' \'"') for item in items]
    items = cell.split(';')  # as for `times`, though a sentence may hold one too
    return items if all(_number_in(item) is not None for item in items) else [cell]


def _number_in(value: Any) -> float | None:
    """An empty or missing value is NaN."""
    text = str(value).strip().replace('\N{MINUS SIGN}', '-')
    if is_blank(value) or text == 'null':
        return math.nan
    with suppress(ValueError):
        return None if _THOUSANDS.fullmatch(text) else float(text.replace(',', '.'))
    return None


def _spell(value: Any, column: str, spec: str | None) -> str:
    """Spells a value in one way, whichever format its table was saved in."""
    if not spec and str(value).strip().isdigit():  # such as an id, with all its digits
        return str(value).strip()
    number = _number_in(value)
    if number is not None and math.isnan(number):
        return _UNKNOWN
    if number is not None and math.isfinite(number):
        with suppress(ValueError):  # such as a fraction for `d`
            return _format(number, spec or '')
    if spec:
        raise UserError(f'"{column}" must be a number for {{:{spec}}}, or empty, not {value!r:.60}')
    text = as_text(str(value) if isinstance(value, bool) else value, column)
    return text.capitalize() if text.lower() in ('true', 'false') else text


def _format(number: float, spec: str) -> str:
    if number.is_integer() and '.' not in spec:  # pandas stores integers with gaps as floats
        return format(int(number), spec)
    if not spec:  # a float32's 12.3 arrives as 12.300000190734863
        return str(np.float32(number) if float(np.float32(number)) == number else number)
    text = format(number, spec)
    return text if re.search('[1-9]', text) else format(0.0, spec)  # never "-0"
