"""Write a model as a self-contained folder, check it against its source, and print its path."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from hopmm.cli.model_options import add_field_argument, add_model_arguments


def add_arguments(parser: ArgumentParser) -> None:
    add_model_arguments(parser, device='cpu')
    parser.add_argument('--out', required=True, type=Path, metavar='FOLDER', help='a new folder')
    parser.add_argument(
        '--dtype', choices=['fp32', 'bf16'], default='fp32', help="of the LLM's weights"
    )
    parser.add_argument(
        '--format',
        choices=['hopmm', 'transformers'],
        default='hopmm',
        help='transformers: a plain VLM that needs no hopmm, for a model without a fusion',
    )
    add_field_argument(parser)


def run(args: Namespace) -> str:
    from hopmm.apis.export import export
    from hopmm.readers.values import as_fields

    options = args.weights, args.dtype, args.device or 'cpu', as_fields(args.field)
    difference = export(args.model, args.out, *options, args.format)
    print(f"Checked: in {args.dtype}, its logits differ from the source's by {difference:.1e}")
    return str(args.out)
