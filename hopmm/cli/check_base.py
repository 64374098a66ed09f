"""Check that a VLM gives the same logits in hopmm as in transformers. Exits with 1 if not."""

from argparse import ArgumentParser, Namespace

from hopmm.cli.model_options import add_processor_argument, read_processor_argument
from hopmm.cli.outcome import Outcome


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument('name', help="the VLM's hub name or folder, as for model.base")
    add_processor_argument(parser)
    parser.add_argument(
        '--device', help='the device, such as cpu or cuda:1 (default: a GPU, if there is one)'
    )
    parser.add_argument(
        '--precision',
        choices=['fp32', 'bf16'],
        default='fp32',
        help='bf16 takes half the memory, but can hide small faults (default: fp32)',
    )


def run(args: Namespace) -> Outcome:
    from hopmm.apis.check_base import check_base

    report = check_base(args.name, read_processor_argument(args), args.device, args.precision)
    return Outcome(str(report), 0 if report.agrees else 1)
