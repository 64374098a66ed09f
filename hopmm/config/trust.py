"""Decides which of the code that a stored config names may run.

A checkpoint may come from anyone. Its code runs only if it is an installed plugin, is already
imported, or is a file that this user has trained with.
"""

import hashlib
import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from importlib import metadata
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from platformdirs import user_state_path
from torch import nn

from hopmm.config.components import without_hopmm_path
from hopmm.config.plugins import ENTRY_POINTS, import_plugins, modules_in, require_plugins
from hopmm.errors import UserError
from hopmm.utils.compat.openmmlab import TOOLBOXES

_SCOPES = ('hopmm', 'mmengine', 'mmcv', *TOOLBOXES)
_REGISTERED_NAME = re.compile(rf'(({"|".join(_SCOPES)})\.)?\w+')
_SHIPPED_CONFIG = re.compile(rf'({"|".join(TOOLBOXES)})::(?!.*\.\.)\w.*')
_CONFIG_SUFFIXES = ('.py', '.json', '.yaml', '.yml')
_trusts_all = ContextVar('trusts_all', default=False)


@contextmanager
def trusting_code() -> Iterator[None]:
    """Lets the checkpoints and exports that are opened inside run the code that they name.

    Examples:
        ```python
        from hopmm import HoPInferencer
        from hopmm.config.trust import trusting_code

        with trusting_code():
            inferencer = HoPInferencer('downloads/their-model')
        ```
    """
    token = _trusts_all.set(True)
    try:
        yield
    finally:
        _trusts_all.reset(token)


def import_stored_code(config: Mapping, plugins: Mapping[str, str | None], folder: Path) -> None:
    """Imports what a stored config needs, after checking that all the code it names is trusted."""

    def require(is_trusted: bool, what: str, flags: str = '--trust-code') -> None:
        if not is_trusted and not _trusts_all.get():
            raise UserError(f'{folder} would run {what}; if you trust it, pass {flags}')

    for module in _modules_of(config, plugins):
        # One that is not here cannot run, and the import's error says how to get it.
        if (place := _locate(module)) and not _is_imported_or_installed(module):
            flags = f'--custom-imports {module} or --trust-code, or in Python import it first'
            require(_record_of(place).exists(), f'the module {module}', flags)
    settings = list(_settings_in(config.get('model')))
    for key, value in settings:
        if _is_config_file(key, value):
            require(_record_of(os.path.realpath(value)).exists(), f'the config file {value}')
        is_kernel = (key == 'attention' or 'attn_implementation' in key) and '/' in str(value)
        require(not is_kernel and not (key == 'trust_remote_code' and value), f'{key}={value!r}')
    require_plugins(plugins, folder)
    # The model's own are in `plugins`. One that is missing here was a metric's or a hook's.
    import_plugins({'imports': list(filter(_locate, modules_in(config.get('custom_imports'))))})
    for name in _type_names(config):
        # A registry calls whatever a dotted path leads to, such as os.system.
        require(bool(_REGISTERED_NAME.fullmatch(name)) or _is_layer(name), f'the type {name}')


def remember_own_code(config: Mapping, plugins: Mapping[str, str | None]) -> None:
    """Records the files that a user's run has used, so that its checkpoints need no flag."""
    places = [_locate(module) for module in _modules_of(config, plugins)]
    settings = _settings_in(config.get('model'))
    places += [os.path.realpath(value) for key, value in settings if _is_config_file(key, value)]
    for place in filter(None, places):
        with suppress(OSError):  # with a read-only home, the flags still work
            (record := _record_of(place)).parent.mkdir(parents=True, exist_ok=True)
            record.write_text(place, encoding='utf-8')


def _modules_of(config: Mapping, plugins: Mapping[str, str | None]) -> Iterator[str]:
    yield from (*modules_in(config.get('custom_imports')), *plugins)
    for name in _type_names(config):
        # A registry also tries to import a name that it does not know.
        if not _REGISTERED_NAME.fullmatch(name) or '.' not in name:
            yield name.rpartition('.')[0] or name


def _type_names(config: Mapping) -> Iterator[str]:
    settings = _settings_in(config.get('model'))
    names = (value for key, value in settings if key in ('type', '_scope_') and type(value) is str)
    return map(without_hopmm_path, names)


def _settings_in(node: Any, key: str = '') -> Iterator[tuple[str, Any]]:
    if isinstance(node, Mapping):
        for name, value in node.items():
            yield from _settings_in(value, str(name))
    elif isinstance(node, list | tuple):
        for value in node:
            yield from _settings_in(value, key)
    else:
        yield key, node


def _is_config_file(key: str, value: Any) -> bool:
    is_file = key == 'architecture' and str(value).endswith(_CONFIG_SUFFIXES)
    return is_file and not _SHIPPED_CONFIG.fullmatch(str(value))


def _is_imported_or_installed(module: str) -> bool:
    installed = (point.module for point in metadata.entry_points(group=ENTRY_POINTS))
    packages = {*_SCOPES, *(name.partition('.')[0] for name in installed)}
    return module in sys.modules or module.partition('.')[0] in packages


def _locate(module: str) -> str:
    """Says where a module would be imported from, without running it. Empty if it is not found."""
    top = module.partition('.')[0]
    with suppress(ImportError, ValueError):
        if spec := find_spec(top) or PathFinder.find_spec(top, [os.getcwd()]):
            places = spec.submodule_search_locations or [str(spec.origin)]
            return f'{module} in {", ".join(sorted(set(map(os.path.realpath, places))))}'
    return ''


def _is_layer(path: str) -> bool:
    module, _, name = path.rpartition('.')
    kind = getattr(sys.modules.get(module), name, None)
    return isinstance(kind, type) and issubclass(kind, nn.Module)


def _record_of(place: str) -> Path:
    name = hashlib.sha256(os.fsencode(place)).hexdigest()
    return user_state_path('hopmm') / 'own-code-v1' / name
