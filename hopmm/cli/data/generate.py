"""Write true and balanced questions from boxes or label maps."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from hopmm.cli.options import add_trust_arguments


def add_arguments(parser: ArgumentParser) -> None:
    """Write true and balanced questions from boxes or label maps."""
    parser.set_defaults(run=run)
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
    parser.add_argument('--seed', type=int, default=0, help='the seed of the draw (default: 0)')
    parser.add_argument(
        '--model',
        help='a config, checkpoint or export whose SceneWords sources annotate raw footage',
    )
    add_trust_arguments(parser)


def run(args: Namespace) -> str:
    from hopmm.apis.questions.generating import Generator, check_table_path, read_annotated

    kinds = (args.kinds or '').replace(',', ' ').split()
    generator = Generator(args.per_clip, kinds, args.seed, args.avoid, args.max_bad_clips)
    check_table_path(args.out, [args.source, *args.avoid])
    if args.model is None:
        clips = read_annotated(args.source, args.media_root)
        return f'{args.out}: {generator.write(clips, args.out)}'

    from hopmm.apis.annotate import annotate

    clips = annotate(args.source, args.model, args.out.with_suffix(''))
    return (
        f'{args.out}: {generator.write(clips, args.out)}\n'
        'The answers are model-labelled, so training on them needs --model-labels'
    )
