"""Write a model as a self-contained folder, check it against its source, and print its path."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from hopmm.cli.model_options import (
    add_field_argument,
    add_model_arguments,
    add_without_hints_argument,
)


def add_arguments(parser: ArgumentParser) -> None:
    add_model_arguments(parser, device='cpu')
    parser.add_argument(
        '--out',
        required=True,
        type=Path,
        metavar='FOLDER',
        help='the folder to write, which must be new or empty',
    )
    parser.add_argument(
        '--dtype',
        choices=['fp32', 'bf16'],
        default='fp32',
        help="the dtype of the LLM's weights (default: fp32)",
    )
    parser.add_argument(
        '--format',
        choices=['hopmm', 'transformers'],
        default='hopmm',
        help='transformers writes a plain VLM that loads without hopmm, and needs a model '
        'without a fusion (default: hopmm)',
    )
    add_field_argument(parser)
    add_without_hints_argument(parser)


def run(args: Namespace) -> str:
    from hopmm.apis.export import export
    from hopmm.readers.values import as_fields

    options = args.weights, args.dtype, args.device or 'cpu', as_fields(args.field)
    difference = export(args.model, args.out, *options, args.format, args.without_hints)
    print(f"Checked: in {args.dtype}, its logits differ from the source's by {difference:.1e}")
    return str(args.out)
