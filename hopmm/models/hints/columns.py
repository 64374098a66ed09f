"""The hint that tells a table's columns in words. It is not in the paper."""

import math
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from string import Formatter
from typing import Any

from hopmm.errors import UserError, naming
from hopmm.models.hints.base import WordHint
from hopmm.readers import Record
from hopmm.readers.values import as_items, as_label, is_blank, spelt_list
from hopmm.registry import HINTS
from hopmm.structures import Clip, Context, Features
from hopmm.structures.context import select_columns

_UNKNOWN = 'unknown'
_DECIMAL_COMMA = re.compile(r',(?!\d{3}$)')  # before three digits, it may separate thousands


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
            `.1f`, must hold numbers. Any other is told as it is written.
    """

    reads = ('clips', 'fields')

    def __init__(self, text_width: int, template: str) -> None:
        super().__init__()
        self.out_width = text_width
        try:
            self.pieces = list(Formatter().parse(template))
            self.formats = [(name, spec or '') for _, name, spec, _ in self.pieces if name]
            for _, name, spec, conversion in self.pieces:
                format(0.5, spec or '')
                if name == '' or conversion:
                    raise ValueError('braces hold a column and its format')
            if not self.formats:
                raise ValueError('it names no column')
        except (ValueError, TypeError) as error:
            raise UserError(
                f"template {template!r}: {error}; write it as 'Speed: {{speed:.0f}} km/h.'"
            ) from error
        self.reads_columns = tuple(dict(self.formats))

    @property
    def example_fields(self) -> dict[str, Any]:
        return {column: 0 for column, _ in self.formats}

    def check_table(self, records: Iterable[Record]) -> None:
        """Refuses a bad cell before any work. A pipeline may still add a column that is absent."""
        for record in records:
            cells = select_columns(record.fields, self.reads_columns)
            with naming(record.origin):
                for column, spec in self.formats:
                    for value in _values_in(cells.get(column)):
                        _spell(value, column, spec)

    def describe(self, features: Features, context: Context) -> list[str]:
        return list(map(self._text, context.fields, context.clips))

    def _text(self, fields: Mapping[str, Any], clip: Clip) -> str:
        with naming(clip.origin):
            cells = {column: _cell_of(fields, column, clip) for column, _ in self.formats}
            if not clip.is_last and all(len(values) == 1 for values in cells.values()):
                return ''
            text = ' '
            for literal, column, spec, _ in self.pieces:
                text += literal
                if column:
                    value = cells[column][clip.position if len(cells[column]) > 1 else 0]
                    text += _spell(value, column, spec or '')
        return text


def _cell_of(fields: Mapping[str, Any], column: str, clip: Clip) -> list:
    """Returns a column's one value for the clip, or its value for each frame."""
    if column not in fields:
        raise UserError(
            f'this model needs "{column}", as a column of the table or a field of the call; '
            'leave it empty where it is not known'
        )
    values = _values_in(fields[column])
    if len(values) not in (1, len(clip.frames)):
        raise UserError(
            f'"{column}" has {len(values)} values for {len(clip.frames)} frame(s); give one '
            'value, or one for each'
        )
    return values


def _values_in(cell: Any) -> list:
    listed = spelt_list(cell)
    return as_items(cell if listed is None else listed) or [None]


def _spell(value: Any, column: str, spec: str) -> str:
    if is_blank(value):
        return _UNKNOWN
    if not spec:
        is_whole = isinstance(value, float) and value.is_integer()  # as pandas stores integers
        return str(as_label(value if is_whole else str(value), column))
    with suppress(ValueError):
        number = float(_DECIMAL_COMMA.sub('.', str(value).strip()).replace('\N{MINUS SIGN}', '-'))
        if math.isnan(number):  # as numpy and MATLAB write a missing value
            return _UNKNOWN
        if math.isfinite(number):
            text = format(number, spec)
            return text if re.search('[1-9]', text) else format(0.0, spec)  # never "-0"
    raise UserError(f'"{column}" must be a number such as 12.5, or empty, not {value!r:.60}')
