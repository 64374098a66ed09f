"""Print versions, devices, plugins and the engines that can run here."""

from argparse import ArgumentParser, Namespace


def add_arguments(parser: ArgumentParser) -> None:
    """This command takes no arguments."""


def run(args: Namespace) -> str:
    from hopmm.apis.environment import describe_environment

    report = describe_environment()
    width = max(map(len, report))
    return '\n'.join(f'{name:{width}}  {value}' for name, value in report.items())
