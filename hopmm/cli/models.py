"""The commands that write, check and list models, and `env`, which says what can run here."""

from argparse import ArgumentParser, Namespace
from itertools import chain
from pathlib import Path

from hopmm.cli import options
from hopmm.cli.running import Outcome
from hopmm.config.catalog import describe_models, starting_points
from hopmm.errors import UserError


def define_export(parser: ArgumentParser) -> None:
    """Write a model as a self-contained folder, check it against its source, and print its path."""
    options.add_model_arguments(parser, device='cpu')
    _add_folder_argument(parser)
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
    options.add_field_argument(parser)
    options.add_without_hints_argument(parser)
    parser.set_defaults(run=_export)


def _export(args: Namespace) -> str:
    from hopmm.apis.export import export
    from hopmm.readers.values import as_fields

    given = args.weights, args.dtype, args.device or 'cpu', as_fields(args.field)
    difference = export(args.model, Path(args.out), *given, args.format, args.without_hints)
    print(f"Checked: in {args.dtype}, its logits differ from the source's by {difference:.1e}")
    return str(Path(args.out))


def define_quantize(parser: ArgumentParser) -> None:
    """Write an export whose LLM has 4-bit weights, calibrated on your data, and print its path."""
    options.add_model_arguments(parser)
    parser.add_argument(
        '--data',
        required=True,
        metavar='FILE',
        help='the calibration data: questions with answers, in any supported format',
    )
    _add_folder_argument(parser)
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
    options.add_reading_arguments(parser)
    options.add_model_labels_argument(parser)
    parser.set_defaults(run=_quantize)


def _quantize(args: Namespace) -> str:
    from hopmm.apis.quantize import quantize

    given = args.weights, args.samples, args.group_size, args.method, args.device
    result = quantize(args.model, args.data, args.out, *given, **options.reading_options(args))
    counts = ' and '.join(f'{n} in groups of {size}' for size, n in result['layers'].items())
    print(
        f'Linear layers in 4 bits: {counts}. The embeddings and the output layer are as they were'
    )
    print(f'KL divergence from the source, on other rows: {result["kl"]:.2g} an answer token')
    return args.out


def define_check_base(parser: ArgumentParser) -> None:
    """Check that a VLM gives the same logits in hopmm as in transformers. Exits with 1 if not."""
    parser.add_argument('name', help="the VLM's hub name or folder, as for model.base")
    options.add_processor_argument(parser)
    parser.add_argument(
        '--device', help='the device, such as cpu or cuda:1 (default: a GPU, if there is one)'
    )
    parser.add_argument(
        '--precision',
        choices=['fp32', 'bf16'],
        default='fp32',
        help='bf16 takes half the memory, but can hide small faults (default: fp32)',
    )
    parser.set_defaults(run=_check_base)


def _check_base(args: Namespace) -> Outcome:
    from hopmm.apis.check_base import check_base

    report = check_base(
        args.name, options.read_processor_argument(args), args.device, args.precision
    )
    return Outcome(str(report), 0 if report.agrees else 1)


def define_list(parser: ArgumentParser) -> None:
    """List the configs to start from, by purpose. Each can be given by its name."""
    parser.add_argument('pattern', nargs='?', help='list all the names that contain this')
    parser.add_argument('-a', '--all', action='store_true', help='list every name')
    parser.add_argument(
        '-l',
        '--long',
        action='store_true',
        help="list every name with its description, and the paper's score",
    )
    parser.set_defaults(run=_list)


def _list(args: Namespace) -> str:
    entries = describe_models(args.pattern or '*')
    if not entries:
        raise UserError(f'no name contains {args.pattern!r}; `hopmm list --all` shows them')
    if args.long:
        return '\n'.join(_described(entries, with_scores=True).values())
    if args.all or args.pattern:
        return '\n'.join(entries)
    purposes = starting_points()
    lines = _described({name: entries[name] for name in chain(*purposes.values())})
    groups = ('\n  '.join([title, *(lines[n] for n in names)]) for title, names in purposes.items())
    ending = f'`hopmm list --all` has all {len(entries)}, and `hopmm list WORD` searches them.'
    return '\n\n'.join([*groups, ending])


def _described(entries: dict[str, dict], with_scores: bool = False) -> dict[str, str]:
    width, lines = max(map(len, entries), default=0), {}
    for name, entry in entries.items():
        scores = entry.get('PaperScores', {}) if with_scores else {}
        said = (f" (the paper's {metric}: {score})" for metric, score in scores.items())
        lines[name] = f'{name:{width}}  {entry.get("Description", "")}{"".join(said)}'
    return lines


def define_env(parser: ArgumentParser) -> None:
    """Print versions, devices, plugins and the engines that can run here."""
    parser.set_defaults(run=_env)


def _env(args: Namespace) -> str:
    from hopmm.apis.environment import describe_environment

    report = describe_environment()
    width = max(map(len, report))
    return '\n'.join(f'{name:{width}}  {value}' for name, value in report.items())


def _add_folder_argument(parser: ArgumentParser) -> None:
    parser.add_argument(
        '--out',
        required=True,
        metavar='FOLDER',
        help='the folder to write, which must be new or empty',
    )
