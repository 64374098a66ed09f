"""Print versions, devices, plugins and the engines that can run here."""

from argparse import ArgumentParser, Namespace


def add_arguments(parser: ArgumentParser) -> None:
    """It has none."""


def run(args: Namespace) -> str:
    from hopmm.environment import describe_environment

    report = describe_environment()
    width = max(map(len, report))
    return '\n'.join(f'{name:{width}}  {value}' for name, value in report.items())
