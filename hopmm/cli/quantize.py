"""Write an export whose LLM has 4-bit weights, calibrated on your data, and print its path."""

from argparse import ArgumentParser, Namespace

from hopmm.cli.file_options import add_reading_arguments, reading_options
from hopmm.cli.model_options import add_model_arguments
from hopmm.cli.run_options import add_model_labels_argument


def add_arguments(parser: ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument(
        '--data',
        required=True,
        metavar='FILE',
        help='the calibration data: questions with answers, in any supported format',
    )
    parser.add_argument(
        '--out',
        required=True,
        metavar='FOLDER',
        help='the folder to write, which must be new or empty',
    )
    parser.add_argument(
        '--samples',
        type=int,
        default=32,
        metavar='N',
        help='the number of rows to calibrate on (default: 32)',
    )
    parser.add_argument(
        '--group-size',
        type=int,
        default=64,
        choices=[32, 64, 128, 256],
        help='how many weights share a scale (default: 64)',
    )
    parser.add_argument(
        '--method',
        choices=['awq', 'rounding'],
        default='awq',
        help='rounding is an uncalibrated baseline (default: awq)',
    )
    add_reading_arguments(parser)
    add_model_labels_argument(parser)


def run(args: Namespace) -> str:
    from hopmm.apis.quantize import quantize

    options = args.weights, args.samples, args.group_size, args.method, args.device
    result = quantize(args.model, args.data, args.out, *options, **reading_options(args))
    counts = ' and '.join(f'{n} in groups of {size}' for size, n in result['layers'].items())
    print(
        f'Linear layers in 4 bits: {counts}. The embeddings and the output layer are as they were'
    )
    print(f'KL divergence from the source, on other rows: {result["kl"]:.2g} an answer token')
    return args.out
