"""Finds and imports plugins."""

import os
import sys
from collections.abc import Mapping
from functools import cache
from importlib import import_module, metadata
from typing import Any

from hopmm.errors import UserError, first_line
from hopmm.registry import ADAPTERS, FUSIONS, HINTS, LLMS, MODELS, REDUCERS, SOURCES

ENTRY_POINTS = 'hopmm.plugins'


def import_plugins(custom_imports: Mapping[str, Any] | None) -> None:
    """Imports the modules of a config's `custom_imports`, from the current folder too."""
    for module in modules_in(custom_imports):
        try:
            _import_from_here(module)
        except ImportError as error:
            if not (custom_imports or {}).get('allow_failed_imports'):
                raise UserError(
                    f'custom_imports: cannot import {module} ({first_line(error)}); '
                    'install it, or run from the folder that holds it'
                ) from error


def modules_in(custom_imports: Mapping[str, Any] | None) -> list[str]:
    modules = (custom_imports or {}).get('imports') or []
    return [modules] if isinstance(modules, str) else list(modules)


@cache
def import_installed_plugins() -> dict[str, str | None]:
    """Imports the installed plugins, and maps each package to its import error or to None."""
    faults: dict[str, str | None] = {}
    for point in metadata.entry_points(group=ENTRY_POINTS):
        package = point.dist.name if point.dist else point.name
        try:
            point.load()
            faults.setdefault(package, None)
        except Exception as error:  # a broken plugin must not stop those who do not use it
            faults[package] = f'{type(error).__name__}: {first_line(error)}'
    return faults


def remedy_for_unknown_names(faults: Mapping[str, str | None], imported_by: str) -> str:
    """Returns advice for an unknown type name. `faults` comes from `import_installed_plugins`."""
    broken = [f'{package} does not import: {why}' for package, why in faults.items() if why]
    return '; '.join(broken) or f'a plugin must be installed, or in {imported_by}'


def plugins_of(model: Any) -> dict[str, str | None]:
    """Maps each plugin module that a model uses to its installed package, or to None."""
    registered = {
        part
        for r in (MODELS, HINTS, SOURCES, FUSIONS, ADAPTERS, REDUCERS, LLMS)
        for part in r.module_dict.values()
    }
    modules = {type(part).__module__ for part in model.modules() if type(part) in registered}
    bases = (
        part.base for part in model.modules() if hasattr(getattr(part, 'base', None), 'family')
    )
    modules |= {type(base.family).__module__ for base in bases}
    return {name: _package_of(name) for name in sorted(modules) if _top_of(name) != 'hopmm'}


def require_plugins(plugins: Mapping[str, str | None], needed_by: object) -> None:
    """Imports the modules that `plugins_of` listed, and says how to get one that is missing."""
    for module, package in plugins.items():
        try:
            _import_from_here(module)
        except ImportError as error:
            remedy = 'install that package' if package else 'run from the folder that holds it'
            raise UserError(
                f'{needed_by} needs the plugin {package or module} ({first_line(error)}); {remedy}'
            ) from error


def _import_from_here(module: str) -> None:
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    import_module(module)


@cache
def _package_of(module: str) -> str | None:
    for point in metadata.entry_points(group=ENTRY_POINTS):  # this finds editable installs too
        if point.dist and _top_of(point.module) == _top_of(module):
            return point.dist.name
    owners = metadata.packages_distributions().get(_top_of(module), [])
    is_installed = 'site-packages' in (getattr(sys.modules.get(module), '__file__', None) or '')
    return owners[0] if owners and is_installed else None


def _top_of(module: str) -> str:
    return module.partition('.')[0]
