"""Builds components from `dict(type=..., ...)` configs, with errors that name the key."""

import inspect
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any
from weakref import WeakKeyDictionary

from mmengine.registry import Registry
from torch import nn

from hopmm.config.plugins import import_installed_plugins, remedy_for_unknown_names
from hopmm.errors import UserError
from hopmm.utils.compat.openmmlab import TOOLBOXES, import_toolbox

_SETTINGS: WeakKeyDictionary[nn.Module, dict[str, Any]] = WeakKeyDictionary()


def resolve(registry: Registry, cfg: Any, where: str, base: type = object) -> Any:
    """Returns the class that a config names, after checking the config's other keys.

    `where` is the config's dotted path, for error messages.
    """
    if not isinstance(cfg, Mapping) or 'type' not in cfg:
        raise UserError(f"{where} must be a dict with a 'type', not {cfg!r}")
    name = without_hopmm_path(cfg['type'])
    if (toolbox := str(name).partition('.')[0]) in TOOLBOXES:
        import_toolbox(toolbox)
    component = registry.get(name) if isinstance(name, str) else name
    plugins = import_installed_plugins() if component is None else {}
    component = component or registry.get(str(name))
    if not callable(component) or not _is_a(component, base):
        known = {**getattr(registry.parent, 'module_dict', {}), **registry.module_dict}
        choices = ', '.join(sorted(key for key, value in known.items() if _is_a(value, base)))
        remedy = remedy_for_unknown_names(plugins, 'custom_imports')
        raise UserError(
            f'{where}.type: unknown type {name!r}; the registered ones are {choices} ({remedy})'
        )
    taken = arguments_of(component)
    if taken is not None:
        check_keys(cfg.keys() - {'type', '_scope_'}, taken, where, component.__name__)
    return component


def without_hopmm_path(kind: Any) -> Any:
    """Reduces `hopmm.*.X` to `X`. A class is stored by its module's path, which may have moved."""
    return re.sub(r'^hopmm\.[\w.]+\.(?=[A-Z]\w*$)', '', kind) if isinstance(kind, str) else kind


def build(registry: Registry, cfg: Any, where: str, base: type = object, **injected: Any) -> Any:
    """Builds a component from its config.

    Args:
        registry: The registry in which `cfg['type']` is looked up.
        cfg: A dict with `type`, a name or a class, and the constructor's arguments.
        where: The config's dotted path, such as `model.encoder`, for error messages.
        base: The class that the component must derive from.
        **injected: Arguments such as `visual_width`. The constructor gets those that it
            names, and the config may not set them too.

    Returns:
        The component.
    """
    component = resolve(registry, cfg, where, base)
    parameters = inspect.signature(component).parameters
    asked = arguments_of(component) or parameters
    arguments = {key: value for key, value in injected.items() if key in asked}
    if repeated := arguments.keys() & cfg.keys():
        raise UserError(f'{where}.{min(repeated)} follows from the other parts; leave it out')
    arguments.update((key, value) for key, value in cfg.items() if key not in ('type', '_scope_'))
    try:
        inspect.signature(component).bind(**arguments)
    except TypeError as error:
        raise UserError(f'{where}: {component.__name__} is {error}') from error
    try:
        built = component(**arguments)
    except UserError as error:
        if str(error).startswith(f'{where}.'):  # an inner component has already said where
            raise
        raise type(error)(f'{where}: {error}') from error
    if isinstance(built, nn.Module):
        _SETTINGS[built] = arguments
    return built


def settings_of(part: nn.Module) -> dict[str, Any]:
    """Returns the arguments with which `build` constructed the part."""
    return _SETTINGS.get(part, {})


def dataset_configs(node: Any) -> Iterator[Any]:
    """Yields the config of each dataset in a dataloader's config, also inside wrappers."""
    if isinstance(node, list | tuple):
        for each in node:
            yield from dataset_configs(each)
    elif isinstance(node, Mapping):
        if inner := node.get('datasets') or node.get('dataset'):
            yield from dataset_configs(inner)
        else:
            yield node


def check_keys(keys: Collection[str], taken: Collection[str], where: str, taker: str) -> None:
    if unknown := sorted(set(keys) - set(taken)):
        raise UserError(
            f'{where}.{unknown[0]}: {taker} takes no such key, only '
            f'{", ".join(sorted(taken)) or "type"} (to swap a type, add _delete_=True)'
        )


def arguments_of(component: Callable) -> set[str] | None:
    """Returns the keywords that a callable takes, or None if it takes any.

    A constructor's `**kwargs` are followed to its base classes.
    """
    if inspect.isclass(component):
        chain = [vars(cls)['__init__'] for cls in component.__mro__[:-1] if '__init__' in vars(cls)]
    else:
        chain = [component]
    names: set[str] = set()
    for function in chain:
        if function.__module__ == 'torch.nn.modules.module':  # nn.Module rejects its **kwargs
            return names
        parameters = inspect.signature(function).parameters.values()
        names |= {p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
        names.discard('self')
        if not any(p.kind is p.VAR_KEYWORD for p in parameters):
            return names
    return None if chain else names


def _is_a(component: Any, base: type) -> bool:
    return base is object or (inspect.isclass(component) and issubclass(component, base))
