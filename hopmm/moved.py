"""Keeps the old names of moved modules and renamed methods working."""

import sys
from collections.abc import Callable, Mapping
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from itertools import takewhile
from types import ModuleType
from typing import Any

MOVED_MODULES = {
    'hopmm.engine.building': 'hopmm.models.runtime.building',
    'hopmm.engine.disk_cache': 'hopmm.models.runtime.disk_cache',
    'hopmm.engine.feature_cache': 'hopmm.models.runtime.feature_cache',
    'hopmm.engine.precision': 'hopmm.models.runtime.precision',
    'hopmm.engine.sharding': 'hopmm.models.runtime.sharding',
    'hopmm.models.checkpoints.exporting': 'hopmm.models.exporting',
    'hopmm.models.checkpoints.hub': 'hopmm.models.pretrained.hub',
    'hopmm.models.checkpoints.openmmlab': 'hopmm.models.pretrained.openmmlab',
    'hopmm.models.checkpoints.pretrained': 'hopmm.models.pretrained.modules',
    'hopmm.models.checkpoints.weights': 'hopmm.models.pretrained.weights',
    'hopmm.models.hints.scene': 'hopmm.models.sources.scene_words',
}
RENAMED_LLM_METHODS = {
    'hold_in': 'cast_weights',
    'place': 'compute_position_ids',
    'spell': 'decode_prompt',
}


class OldNames(MetaPathFinder, Loader):
    """Imports an old name as the same module object, so that patching either patches both."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED_MODULES else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(MOVED_MODULES[module.__name__])


def moved_attributes(package: str) -> Callable[[str], ModuleType]:
    """Returns a `__getattr__` for a package, which finds the modules that have moved out of it."""

    def find(name: str) -> ModuleType:
        if f'{package}.{name}' not in MOVED_MODULES:
            raise AttributeError(f'module {package!r} has no attribute {name!r}')
        return import_module(MOVED_MODULES[f'{package}.{name}'])

    return find


def alias_renamed_methods(subclass: type, base: type, renamed: Mapping[str, str]) -> None:
    """Makes an override of a method's old or new name an override of both.

    Call it from `base.__init_subclass__`. Each class before `base` in the MRO that defines only
    one of the names gets the other as an alias. Mixins get it too, so that `super()` reaches
    every override in turn, whichever name each one uses.
    """
    for owner in takewhile(lambda each: each is not base, subclass.__mro__):
        for old, new in renamed.items():
            for name, alias in ((old, new), (new, old)):
                if name in vars(owner) and alias not in vars(owner):
                    setattr(owner, alias, vars(owner)[name])
