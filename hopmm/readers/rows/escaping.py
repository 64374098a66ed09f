"""Escapes CSV cells with a leading apostrophe, so that a spreadsheet keeps them as text.

A CSV has no types, so a spreadsheet would otherwise evaluate `=A1` and turn `Jan 5` into a date.
"""

import re

_FORMULA = re.compile(r'\s*[=+@-]')
_NUMBER = re.compile(r'-?\d+(\.\d+)?([eE][+-]?\d+)?')
_PLAIN_INTEGER = re.compile(r'0|[1-9]\d{0,10}')  # which a spreadsheet saves unchanged
_WORD = re.compile(r'[^\W\d_]{3,}')
_VALUE_IN_VERSION_1 = re.compile(r'\d[\d.,:/%\seE-]*|(?i:true|false)')


def escape(text: str, keeps_spelling: bool = False) -> str:
    """Escapes formulas. With `keeps_spelling`, it also escapes numbers, dates and booleans."""
    is_formula = _FORMULA.match(text) and (keeps_spelling or not _NUMBER.fullmatch(text))
    is_changed = is_formula or (keeps_spelling and _may_be_a_value(text))
    return f"'{text}" if is_changed or unescape(text) != text else text


def unescape(text: str, is_version_1: bool = False) -> str:
    """Undoes `escape`. Version 1 escaped less, so its other apostrophes belong to the text."""
    bare = text.lstrip("'")
    if bare == text:
        return text
    is_value = _may_be_a_value(bare) and (not is_version_1 or _VALUE_IN_VERSION_1.fullmatch(bare))
    return text[1:] if is_value or _FORMULA.match(bare) else text


def _may_be_a_value(text: str) -> bool:
    """Numbers and dates are spelt in many ways, all with a digit and at most one word."""
    if not re.search(r'\d', text):
        return text.strip().lower() in ('true', 'false')
    is_prose = len(_WORD.findall(text)) > 1 or re.search('[\'"?!]', text)
    return not is_prose and not _PLAIN_INTEGER.fullmatch(text)
