from importlib import import_module
from typing import Any

from hopmm.errors import UserError


def import_extra(module: str, extra: str, purpose: str) -> Any:
    """Imports a module that one of setup.py's extras installs."""
    try:
        return import_module(module)
    except ImportError as error:
        raise UserError(
            f"{purpose} needs {module.partition('.')[0]}; in hopmm's folder, run: "
            f'pip install ".[{extra}]"'
        ) from error
