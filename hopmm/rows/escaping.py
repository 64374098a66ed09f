"""A CSV has no types, so a spreadsheet runs `=A1` and turns `1-2` into a date. An apostrophe in
front keeps such a cell as text."""

import re

_FORMULA = r'\s*[=+@-]'
_NUMBER = re.compile(r'-?\d+(\.\d+)?([eE][+-]?\d+)?')
# Numbers, dates and truth values, but for a plain whole number, which comes back as it was.
_REWRITTEN = r'(?!(0|[1-9]\d{0,10})$)(\d[\d.,:/%\seE-]*|(?i:true|false))$'
_ESCAPED = re.compile(rf"'+({_FORMULA}|{_REWRITTEN})")


def escape(text: str, keeps_spelling: bool = False) -> str:
    """Formulas are always escaped, and numbers and dates only if their spelling must stay."""
    is_formula = re.match(_FORMULA, text) and (keeps_spelling or not _NUMBER.fullmatch(text))
    is_rewritten = keeps_spelling and re.match(_REWRITTEN, text)
    return f"'{text}" if is_formula or is_rewritten or _ESCAPED.match(text) else text


def unescape(text: str) -> str:
    return text[1:] if _ESCAPED.match(text) else text
