"""Keeps modules that have moved importable by their old names."""

import sys
from collections.abc import Callable
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

MOVED_MODULES = {
    'hopmm.engine.building': 'hopmm.runtime.building',
    'hopmm.engine.disk_cache': 'hopmm.runtime.disk_cache',
    'hopmm.engine.feature_cache': 'hopmm.runtime.feature_cache',
    'hopmm.engine.precision': 'hopmm.runtime.precision',
    'hopmm.engine.sharding': 'hopmm.runtime.sharding',
    'hopmm.models.checkpoints.exporting': 'hopmm.models.exporting',
    'hopmm.models.checkpoints.hub': 'hopmm.models.pretrained.hub',
    'hopmm.models.checkpoints.openmmlab': 'hopmm.models.pretrained.openmmlab',
    'hopmm.models.checkpoints.pretrained': 'hopmm.models.pretrained.modules',
    'hopmm.models.checkpoints.weights': 'hopmm.models.pretrained.weights',
    'hopmm.models.hints.scene': 'hopmm.models.sources.scene_words',
}


class OldNames(MetaPathFinder, Loader):
    """An old name gives the very same module, so that patching either one patches both."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED_MODULES else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(MOVED_MODULES[module.__name__])


def moved_attributes(package: str) -> Callable[[str], ModuleType]:
    """A `__getattr__` for a package, which gives the modules that have left it."""

    def find(name: str) -> ModuleType:
        if f'{package}.{name}' not in MOVED_MODULES:
            raise AttributeError(f'module {package!r} has no attribute {name!r}')
        return import_module(MOVED_MODULES[f'{package}.{name}'])

    return find
