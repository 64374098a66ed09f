from argparse import ArgumentParser
from collections.abc import Mapping
from types import ModuleType


def add_subcommands(parser: ArgumentParser, modules: Mapping[str, ModuleType]) -> None:
    """Adds each module as a subcommand.

    A module has a docstring for the help, `add_arguments`, and either `run` or its own subcommands.
    """
    commands = parser.add_subparsers(required=True, metavar='COMMAND')
    for name, module in modules.items():
        summary = str(module.__doc__).replace('%', '%%')  # argparse formats it
        command = commands.add_parser(name, help=summary, description=module.__doc__)
        module.add_arguments(command)
        if hasattr(module, 'run'):
            command.set_defaults(run=module.run)
