"""Escapes CSV cells with a leading apostrophe, so that a spreadsheet keeps them as text.

A CSV has no types, so a spreadsheet would otherwise evaluate `=A1` and turn `1-2` into a date.
"""

import re

_FORMULA = r'\s*[=+@-]'
_NUMBER = re.compile(r'-?\d+(\.\d+)?([eE][+-]?\d+)?')
# Numbers, dates and booleans, except plain integers, which a spreadsheet saves unchanged.
_REWRITTEN = r'(?!(0|[1-9]\d{0,10})$)(\d[\d.,:/%\seE-]*|(?i:true|false))$'
_ESCAPED = re.compile(rf"'+({_FORMULA}|{_REWRITTEN})")


def escape(text: str, keeps_spelling: bool = False) -> str:
    """Escapes formulas. With `keeps_spelling`, it also escapes numbers, dates and booleans."""
    is_formula = re.match(_FORMULA, text) and (keeps_spelling or not _NUMBER.fullmatch(text))
    is_rewritten = keeps_spelling and re.match(_REWRITTEN, text)
    return f"'{text}" if is_formula or is_rewritten or _ESCAPED.match(text) else text


def unescape(text: str) -> str:
    return text[1:] if _ESCAPED.match(text) else text
