"""The subcommands of `hopmm data`."""

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path

from hopmm.cli.options import (
    add_model_labels_argument,
    add_reading_arguments,
    add_subcommands,
    add_trust_arguments,
    reading_options,
)
from hopmm.cli.running import Outcome


def define_data(parser: ArgumentParser) -> None:
    """Check, split, convert or generate a file of questions."""
    commands = dict(
        check=_define_check, split=_define_split, convert=_define_convert, generate=_define_generate
    )
    add_subcommands(parser, commands)


def _define_check(parser: ArgumentParser) -> None:
    """Describe a file of questions and list its problems. Exits with 1 if there are any."""
    parser.add_argument('file', help='a file of questions, in any supported format')
    add_reading_arguments(parser)
    parser.add_argument(
        '--against',
        metavar='FILE',
        help='find the frames, clips and drives that are also in this file',
    )
    add_reading_arguments(parser.add_argument_group('for the file of --against'), 'against-')
    parser.add_argument(
        '--model',
        metavar='CONFIG',
        help='count the tokens for this model, and find the rows that are too long for it',
    )
    add_model_labels_argument(parser)
    add_trust_arguments(parser)
    parser.add_argument(
        '--quick',
        action='store_true',
        help='only check that images and videos exist, without decoding them',
    )
    parser.add_argument('--json', action='store_true', help='print one JSON object')
    parser.set_defaults(run=_check)


def _check(args: Namespace) -> Outcome:
    from hopmm.apis.data.checking import check_data, describe
    from hopmm.readers import RecordFile

    file = RecordFile(args.file, **reading_options(args))
    against, model = None, None
    if args.against:
        against = RecordFile(args.against, **reading_options(args, 'against_'))
    if args.model:
        from hopmm.apis.inferencer import HoPInferencer

        model = HoPInferencer(args.model, device='cpu').model
    report = check_data(file, against, model, decode=not args.quick)
    text = json.dumps(report, indent=2, ensure_ascii=False) if args.json else describe(report)
    return Outcome(text, 1 if report['problems'] else 0)


def _define_split(parser: ArgumentParser) -> None:
    """Split a file into train.jsonl, val.jsonl and test.jsonl, keeping each drive or video
    whole.
    """
    _add_rewriting_arguments(parser)
    parser.add_argument('out', metavar='OUT_DIR', type=Path, help='the folder for the three files')
    parser.add_argument(
        '--by',
        choices=['drive', 'clip'],
        help='the unit that stays whole (default: a drive, or else a video, or else a clip)',
    )
    parser.add_argument(
        '--shares',
        nargs=3,
        type=float,
        default=[80, 10, 10],
        metavar=('TRAIN', 'VAL', 'TEST'),
        help="each part's share of the questions; 0 omits a part (default: 80 10 10)",
    )
    parser.add_argument('--seed', type=int, default=0, help='the seed of the shuffle (default: 0)')
    parser.set_defaults(run=_split)


def _split(args: Namespace) -> str:
    from hopmm.apis.data.rewriting import split_file
    from hopmm.readers import RecordFile

    file = RecordFile(args.file, **reading_options(args))
    return split_file(file, args.out, args.shares, args.by, args.seed, args.max_bad_rows)


def _define_convert(parser: ArgumentParser) -> None:
    """Convert a file of questions in any supported format to a JSON Lines table."""
    _add_rewriting_arguments(parser)
    parser.add_argument('out', metavar='OUT.jsonl', type=Path, help='the table to write')
    parser.set_defaults(run=_convert)


def _convert(args: Namespace) -> str:
    from hopmm.apis.data.rewriting import convert_file
    from hopmm.readers import RecordFile

    return convert_file(RecordFile(args.file, **reading_options(args)), args.out, args.max_bad_rows)


def _define_generate(parser: ArgumentParser) -> None:
    """Write true and balanced questions from boxes or label maps."""
    parser.add_argument(
        'source',
        type=Path,
        help="a table with `findings`, a COCO or BDD100K file, YOLO's data.yaml, a KITTI folder or "
        'an mmdetection3d info file; with --model, a folder of images and videos',
    )
    parser.add_argument('--out', type=Path, required=True, help='the .jsonl table to write')
    parser.add_argument(
        '--per-clip',
        type=float,
        default=16,
        metavar='N',
        help='the mean number of questions about a clip, at most (default: 16)',
    )
    parser.add_argument(
        '--kinds',
        metavar='A,B',
        help='a comma-separated list from presence, place, count, nearer, distance, ground, '
        "attribute, motion, camera, description and plugins' kinds (default: all)",
    )
    parser.add_argument(
        '--avoid',
        nargs='+',
        default=[],
        metavar='TABLE',
        help='never use a wording of these tables, such as your test questions',
    )
    parser.add_argument(
        '--media-root', metavar='DIR', help='the folder of the images (default: their usual place)'
    )
    parser.add_argument(
        '--max-bad-clips',
        type=int,
        default=0,
        metavar='N',
        help='skip up to N clips that cannot be read, and list them (default: 0)',
    )
    parser.add_argument(
        '--field-of-view',
        type=float,
        metavar='DEGREES',
        help="the camera's view along the frame's longer side (default: any from 50 to 120)",
    )
    parser.add_argument('--seed', type=int, default=0, help='the seed of the draw (default: 0)')
    parser.add_argument(
        '--model',
        help='a config, checkpoint or export whose SceneWords sources annotate raw footage',
    )
    add_trust_arguments(parser)
    parser.set_defaults(run=_generate)


def _generate(args: Namespace) -> str:
    from hopmm.apis.questions import generate_questions

    kinds = (args.kinds or '').replace(',', ' ').split()
    names = ('per_clip', 'seed', 'media_root', 'avoid', 'max_bad_clips', 'field_of_view', 'model')
    options = {name: getattr(args, name) for name in names}
    summary = generate_questions(args.source, args.out, kinds=kinds, **options)
    warning = '\nThe answers are model-labelled, so training on them needs --model-labels'
    return f'{args.out}: {summary}{warning if args.model else ""}'


def _add_rewriting_arguments(parser: ArgumentParser) -> None:
    parser.add_argument('file', help='a file of questions, in any supported format')
    add_reading_arguments(parser)
    add_model_labels_argument(parser)
    parser.add_argument(
        '--max-bad-rows',
        type=int,
        default=0,
        metavar='N',
        help='skip up to N bad rows, and list them (default: 0)',
    )
