"""The configs that ship with hopmm."""

from fnmatch import fnmatch
from os import PathLike
from pathlib import Path
from typing import Any

from hopmm.errors import UserError
from hopmm.utils.files import CONFIG_ROOT


def list_models(pattern: str = '*') -> list[str]:
    """Lists the model names that ship with hopmm. A name works wherever a config file does.

    Args:
        pattern: A part of a name, with `*` as a wildcard.

    Returns:
        The matching names, sorted.

    Examples:
        >>> from hopmm.config.catalog import list_models
        >>> 'hop_smolvlm-256m_camvid' in list_models('smolvlm*camvid')
        True
    """
    return list(describe_models(pattern))


def describe_models(pattern: str = '*') -> dict[str, dict[str, Any]]:
    """Maps each matching name to its entry in the model index, or to `{}` if it has none."""
    entries: dict[str, dict] = {name: {} for name in _shipped()}
    wanted = f'*{pattern.lower()}*'
    entries.update((entry['Name'], entry) for entry in _read_index()['Models'])
    return {name: entries[name] for name in sorted(entries) if fnmatch(name, wanted)}


def starting_points() -> dict[str, list[str]]:
    """Maps each purpose to the few configs that a user starts from."""
    return _read_index()['StartingPoints']


def find_config(name_or_path: str | PathLike) -> Path:
    path = Path(name_or_path)
    if path.is_file():
        return path
    if shipped := _shipped().get(str(name_or_path).removesuffix('.py')):
        return shipped
    raise UserError(f'{path}: no such config file or model name; `hopmm list --all` shows them')


def find_study(name_or_path: str | PathLike) -> Path:
    shipped = {path.stem: path for path in sorted(CONFIG_ROOT.glob('_studies_/*.py'))}
    path = Path(name_or_path)
    if not path.is_file() and str(path) not in shipped:
        raise UserError(f'{path}: no such study file; those that ship are {", ".join(shipped)}')
    return path if path.is_file() else shipped[str(path)]


def _read_index() -> dict[str, Any]:
    import yaml

    return yaml.safe_load((CONFIG_ROOT / 'model-index.yml').read_bytes())


def _shipped() -> dict[str, Path]:
    return {path.stem: path for path in CONFIG_ROOT.glob('[!_]*/**/*.py')}
