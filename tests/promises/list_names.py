"""Run by any hopmm: prints all that a program or a plugin could be written against, as JSON."""

import argparse
import inspect
import json
import pkgutil
import sys
from contextlib import redirect_stdout
from importlib import import_module
from unittest.mock import patch

import hopmm
from hopmm import registry
from hopmm.cli import main
from hopmm.config.catalog import CONFIG_ROOT


def parameters_of(function):
    """Each one's name, whether it may be given by position, and whether it is required."""
    return [
        [p.name, p.kind == p.POSITIONAL_OR_KEYWORD, p.default is p.empty]
        for p in inspect.signature(function).parameters.values()
        if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    ]


def members_of(kind):
    """Its own and those that it inherits within hopmm."""
    for base in filter(lambda base: base.__module__.startswith('hopmm'), kind.__mro__[::-1]):
        yield from dict.fromkeys(vars(base).get('__annotations__', ())).items()
        yield from vars(base).items()


def python_names(wanted):
    for module_name in [*modules(), *getattr(getattr(hopmm, 'moved', None), 'MOVED_MODULES', ())]:
        module = import_module(module_name)
        own = inspect.getsource(module)
        for name, value in list(vars(module).items()):
            path = f'{module_name}.{name}'
            is_defined = any(f'\n{start}' in own for start in definitions_of(name))
            is_listed = name in getattr(module, '__all__', ())
            if name.startswith('_') or not (is_defined or is_listed or path in wanted):
                continue
            yield path, parameters_of(value) if inspect.isfunction(value) else []
            for key, member in members_of(value) if inspect.isclass(value) else ():
                function = getattr(member, '__func__', member)
                if not key.startswith('_') or key in ('__init__', '__call__', '__new__'):
                    is_function = inspect.isfunction(function)
                    yield f'{path}.{key}', parameters_of(function) if is_function else []


def definitions_of(name):
    return f'def {name}(', f'class {name}(', f'class {name}:', f'{name} = ', f'{name}: '


def modules():
    names = (module.name for module in pkgutil.walk_packages(hopmm.__path__, 'hopmm.'))
    # One runs when it is imported, and the other needs an environment of its own.
    return [name for name in names if name not in ('hopmm.cli.__main__', 'hopmm.engine.xtuner')]


def flags_of(parser):
    for action in parser._actions:
        yield from (f'{parser.prog} {flag}' for flag in action.option_strings or [action.dest])
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                yield from flags_of(command)
        else:
            yield from (f'{parser.prog} {action.dest}={choice}' for choice in action.choices or ())


def other_names():
    with (
        patch.object(argparse.ArgumentParser, 'parse_args', autospec=True) as parse,
        patch('hopmm.cli.run_command'),
    ):
        main([])
    yield from flags_of(parse.call_args.args[0])
    for name, each in vars(registry).items():
        yield from (f'{name} {kind}' for kind in getattr(each, '_module_dict', ()))
    for pattern in ('configs/**/*.py', 'tools/**/*.py', 'tools/*.sh'):
        root = CONFIG_ROOT.parent
        yield from (str(path.relative_to(root)) for path in root.glob(pattern))


if __name__ == '__main__':
    with redirect_stdout(sys.stderr):
        # A name that has moved is only imported in its old place, and is looked for there.
        names = dict(python_names(wanted=json.load(sys.stdin)))
        names.update((name, []) for name in other_names())
    print(json.dumps(names))
