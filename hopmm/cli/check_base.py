"""Compare a base with transformers' own model, and say what works. Exits 1 if they differ."""

from argparse import ArgumentParser, Namespace

from hopmm.cli.outcome import Outcome
from hopmm.cli.run_options import parse_options


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument('name', help='a hub name or a folder, as for model.base')
    parser.add_argument(
        '--processor',
        nargs='+',
        action='extend',
        default=[],
        metavar='KEY=VALUE',
        help='as for model.processor, such as do_image_splitting=False',
    )
    parser.add_argument('--device', help='such as cpu or cuda:1 (default: a GPU, if there is one)')
    parser.add_argument(
        '--precision',
        choices=['fp32', 'bf16'],
        default='fp32',
        help='bf16 takes half the memory, and hides small faults (default: fp32)',
    )


def run(args: Namespace) -> Outcome:
    from mmengine.config import Config

    from hopmm.apis.check_base import check_base

    processor = Config()
    processor.merge_from_dict(parse_options(args.processor, '--processor'))
    report = check_base(args.name, processor.to_dict(), args.device, args.precision)
    return Outcome(str(report), 0 if report.agrees else 1)
