"""The commands that ask a model questions: `ask`, `explain` and `serve`."""

import json
import warnings
from argparse import ArgumentParser, Namespace
from dataclasses import fields
from pathlib import Path
from typing import Any

from hopmm.cli import options
from hopmm.errors import HopmmWarning, UserError, import_extra
from hopmm.serving.limits import Limits
from hopmm.utils.files import check_output


def define_ask(parser: ArgumentParser) -> None:
    """Answer questions about one clip."""
    options.add_question_argument(parser, required=True)
    options.add_choices_argument(parser)
    options.add_model_arguments(parser, required=False)
    options.add_engine_arguments(parser)
    options.add_endpoint_arguments(parser)
    options.add_input_arguments(parser)
    options.add_without_hints_argument(parser)
    _add_clip_arguments(parser)
    parser.add_argument(
        '--json',
        action='store_true',
        help='print a JSON list with each question, answer, finish_reason, log_prob, checkpoint '
        'and, for choices, probabilities',
    )
    parser.set_defaults(run=_ask)


def _ask(args: Namespace) -> str:
    from hopmm.readers.choices import as_choices

    clip, fields = _read_clip_arguments(args)
    choices = as_choices(args.choices)
    remote = options.engine_options(args) | options.endpoint_options(args)
    inferencer = _load_inferencer(args, without_hints=args.without_hints, **remote)
    results = inferencer(clip, args.question, args.max_new_tokens, fields=fields, choices=choices)
    for result in results:
        _warn_if_cut(result['question'], result['finish_reason'])
    if args.json:
        named = {'checkpoint': inferencer.checkpoint or 'pretrained'}
        named = {'endpoint': args.endpoint} if args.endpoint else named
        return json.dumps([each | named for each in results], indent=2, ensure_ascii=False)
    # These prints go to stderr, so that each line of stdout is one answer.
    for result in (each for each in results if 'probabilities' in each):
        shares = (f'{choice} {share:.1%}' for choice, share in result['probabilities'].items())
        print(result['question'], *shares, sep='  ')
    return '\n'.join(result['answer'] for result in results)


def define_explain(parser: ArgumentParser) -> None:
    """Draw the hints and the model's attention for a question, and print the pictures' paths."""
    parser.add_argument('-q', '--question', required=True, metavar='TEXT', help='the question')
    options.add_model_arguments(parser)
    options.add_input_arguments(parser)
    _add_clip_arguments(parser)
    parser.add_argument(
        '--out',
        type=Path,
        default=Path('explain.png'),
        metavar='FILE',
        help='a .png, .jpg, .pdf or .svg file; several frames give FILE_1, FILE_2, ... (default: '
        'explain.png)',
    )
    parser.set_defaults(run=_explain)


def _explain(args: Namespace) -> str:
    from hopmm.visualization.panels import draw_explanation
    from hopmm.visualization.pictures import check_format, save_figure

    clip, fields = _read_clip_arguments(args)
    check_format(args.out)
    check_output(args.out, inputs=args.files)
    inferencer = _load_inferencer(args)
    explanation = inferencer.explain(clip, args.question, args.max_new_tokens, fields=fields)
    count = len(explanation.frames)
    paths = [args.out.with_stem(f'{args.out.stem}_{number + 1}') for number in range(count)]
    paths = [args.out] if count == 1 else paths
    for path in paths:
        check_output(path, inputs=args.files)
    for number, path in enumerate(paths):
        save_figure(draw_explanation(explanation, number), path)
    print(f'Answer: {explanation.answer}')
    _warn_if_cut(args.question, explanation.finish_reason)
    return '\n'.join(map(str, paths))


def define_serve(parser: ArgumentParser) -> None:
    """Serve a model through an OpenAI-compatible chat API. --ui adds a web page."""
    options.add_model_arguments(parser)
    options.add_engine_arguments(parser)
    options.add_input_arguments(parser)
    parser.add_argument(
        '--host',
        default='127.0.0.1',
        help='the address to listen on (default: 127.0.0.1); one that other machines can reach '
        'needs an API key',
    )
    parser.add_argument(
        '--port', type=int, default=8000, help='the port to listen on (default: 8000)'
    )
    parser.add_argument('--name', help="the model's name in the API (default: that of --model)")
    parser.add_argument(
        '--api-key',
        metavar='KEY',
        help='require this key from clients; set HOPMM_API_KEY instead to keep it out of `ps`',
    )
    parser.add_argument(
        '--allow-no-key',
        action='store_true',
        help='listen on any --host without a key, so that anyone who reaches it can use the model',
    )
    parser.add_argument('--ui', action='store_true', help='add the web page')
    parser.add_argument(
        '--cache-gb',
        type=float,
        metavar='GB',
        help="the size of the feature cache (default: the config's, or 4)",
    )
    parser.add_argument(
        '--compile',
        action='store_true',
        default=None,
        help='use torch.compile; the first requests of each size are then slow',
    )
    for limit in fields(Limits):
        parser.add_argument(
            f'--{limit.name.replace("_", "-")}',
            type=int,
            default=limit.default,
            metavar='N',
            help=f'{limit.metadata["help"]} (default: {limit.default})',
        )
    parser.set_defaults(run=_serve)


def _serve(args: Namespace) -> str:
    limits = Limits(**{limit.name: getattr(args, limit.name) for limit in fields(Limits)})
    for module in ('fastapi', 'uvicorn'):
        import_extra(module, 'ui' if args.ui else 'serve', 'hopmm serve')
    reading = options.input_options(args)
    if (args.frames or 0) > limits.max_frames:
        raise UserError(f'--frames {args.frames} is over --max-frames {limits.max_frames}')
    if args.fps:
        reading['video']['max_frames'] = limits.max_frames
    from hopmm.serving.server import serve

    names = 'model', 'weights', 'device', 'host', 'port', 'name', 'api_key', 'allow_no_key', 'ui'
    serve(
        **{name: getattr(args, name) for name in (*names, 'cache_gb', 'compile')},
        limits=limits,
        **reading,
        **options.engine_options(args),
    )
    return ''


def _add_clip_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        'files', nargs='+', metavar='FILE', help="a video, or the clip's frames in order"
    )
    parser.add_argument(
        '--start', type=float, metavar='SECONDS', help='where the clip starts in the video'
    )
    parser.add_argument(
        '--end', type=float, metavar='SECONDS', help='where the clip ends in the video'
    )
    parser.add_argument(
        '--cameras', nargs='+', default=(), metavar='NAME', help='the camera of each file'
    )
    parser.add_argument(
        '--times',
        nargs='+',
        type=float,
        default=(),
        metavar='SECONDS',
        help='the time of each image',
    )
    options.add_length_argument(parser)
    options.add_field_argument(parser)


def _read_clip_arguments(args: Namespace) -> tuple[Any, dict[str, Any]]:
    """Returns the footage and the fields. Checks them and the question before a model loads."""
    from hopmm.apis.arguments import build_samples
    from hopmm.media import Footage, VideoSampling
    from hopmm.readers.values import as_cameras, as_fields, as_times

    labels = as_times(args.times), as_cameras(args.cameras)
    clip = Footage.of(args.files, args.start, args.end, *labels)
    build_samples(clip, args.question, VideoSampling(1))
    return clip, as_fields(args.field)


def _load_inferencer(args: Namespace, **more: Any) -> Any:
    from hopmm.apis.inferencer import HoPInferencer

    more |= options.input_options(args)
    inferencer = HoPInferencer(args.model, args.weights, args.device, **more)
    if (
        args.field
        and inferencer.model.columns_read is not None
        and not inferencer.model.columns_read
    ):
        warnings.warn('no hint of this model reads --field', HopmmWarning, stacklevel=1)
    return inferencer


def _warn_if_cut(question: str, finish_reason: str | None) -> None:
    if finish_reason == 'length':
        message = f'the answer to {question!r} was cut short; raise --max-new-tokens'
        warnings.warn(message, HopmmWarning, stacklevel=1)
