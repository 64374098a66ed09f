"""Draw the hints and the model's attention for a question, and print the pictures' paths."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from hopmm.cli.model_options import (
    add_clip_arguments,
    add_model_arguments,
    add_processor_argument,
    read_clip_arguments,
    read_processor_argument,
    warn_if_cut,
    warn_of_unread_fields,
)
from hopmm.utils.files import check_output


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument('-q', '--question', required=True, metavar='TEXT', help='the question')
    add_model_arguments(parser)
    add_processor_argument(parser)
    add_clip_arguments(parser)
    parser.add_argument(
        '--out',
        type=Path,
        default=Path('explain.png'),
        metavar='FILE',
        help='a .png, .jpg, .pdf or .svg file; several frames give FILE_1, FILE_2, ... (default: '
        'explain.png)',
    )


def run(args: Namespace) -> str:
    from hopmm.apis.inferencer import HoPInferencer
    from hopmm.visualization.panels import draw_explanation
    from hopmm.visualization.pictures import check_format, save_figure

    clip, fields = read_clip_arguments(args)
    check_format(args.out)
    check_output(args.out, inputs=args.files)
    processor = read_processor_argument(args)
    inferencer = HoPInferencer(args.model, args.weights, args.device, processor=processor)
    warn_of_unread_fields(inferencer.model, args)
    explanation = inferencer.explain(clip, args.question, args.max_new_tokens, fields=fields)
    count = len(explanation.frames)
    paths = [args.out.with_stem(f'{args.out.stem}_{number + 1}') for number in range(count)]
    paths = [args.out] if count == 1 else paths
    for path in paths:
        check_output(path, inputs=args.files)
    for number, path in enumerate(paths):
        save_figure(draw_explanation(explanation, number), path)
    print(f'Answer: {explanation.answer}')
    warn_if_cut(args.question, explanation.finish_reason)
    return '\n'.join(map(str, paths))
