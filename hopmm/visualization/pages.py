"""Writes an HTML page as one file, which loads nothing from any host."""

from pathlib import Path
from secrets import token_hex
from typing import Any

from jinja2 import Environment, PackageLoader

from hopmm.utils.files import atomic_path


def write_page(path: Path, template: str, **values: Any) -> None:
    environment = Environment(loader=PackageLoader('hopmm.visualization', '.'), autoescape=True)
    page = environment.get_template(template).stream(nonce=token_hex(16), **values)
    with atomic_path(path) as draft:
        page.dump(str(draft), encoding='utf-8', errors='replace')
