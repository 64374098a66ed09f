"""The arguments of commands that load a model, and of those that ask it about a clip."""

import warnings
from argparse import ArgumentParser, Namespace
from typing import Any

from hopmm.cli.run_options import parse_options
from hopmm.errors import HopmmWarning
from hopmm.limits import ENGINE_TIMEOUT


def add_model_arguments(parser: ArgumentParser, device: str = 'a GPU, if there is one') -> None:
    parser.add_argument(
        '--model',
        required=True,
        help='a name from `hopmm list`, a config, a checkpoint, an export, '
        'or the hub name or folder of a VLM of transformers',
    )
    parser.add_argument('--weights', help='a checkpoint for the config')
    parser.add_argument('--device', help=f'such as cpu or cuda:1 (default: {device})')


def add_processor_argument(parser: ArgumentParser) -> None:
    parser.add_argument(
        '--processor',
        nargs='+',
        action='extend',
        default=[],
        metavar='KEY=VALUE',
        help="options of a base's image processor, such as do_image_splitting=False",
    )


def read_processor_argument(args: Namespace) -> dict[str, Any]:
    from mmengine.config import Config

    options = Config()
    options.merge_from_dict(parse_options(args.processor, '--processor'))
    return options.to_dict()


def add_engine_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        '--engine-url', metavar='URL', help="of a vLLM that serves this export's LLM"
    )
    parser.add_argument(
        '--engine-timeout',
        type=float,
        metavar='SECONDS',
        help=f'to wait for each of its tokens (default: {ENGINE_TIMEOUT})',
    )


def engine_options(args: Namespace) -> dict[str, Any]:
    return {'engine_url': args.engine_url, 'engine_timeout': args.engine_timeout}


def add_choices_argument(parser: ArgumentParser) -> None:
    parser.add_argument(
        '--choices',
        nargs='+',
        action='extend',
        metavar='ANSWER',
        help='the possible answers; the likeliest is given, with the probability of each',
    )


def add_length_argument(parser: ArgumentParser) -> None:
    parser.add_argument(
        '--max-new-tokens', type=int, metavar='N', help="the longest answer (default: the config's)"
    )


def add_field_argument(parser: ArgumentParser) -> None:
    parser.add_argument(
        '--field',
        action='append',
        default=[],
        metavar='COLUMN=VALUE',
        help="for a hint that reads a table's other columns, as findings=FILE; may be repeated",
    )


def add_clip_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        'files', nargs='+', metavar='FILE', help="a video, or the clip's frames in order"
    )
    parser.add_argument('--start', type=float, metavar='SECONDS', help='of the clip in the video')
    parser.add_argument('--end', type=float, metavar='SECONDS')
    parser.add_argument(
        '--cameras', nargs='+', default=(), metavar='NAME', help='one for each file'
    )
    parser.add_argument(
        '--times', nargs='+', type=float, default=(), metavar='SECONDS', help='one for each image'
    )
    add_length_argument(parser)
    add_field_argument(parser)


def warn_of_unread_fields(model: Any, args: Namespace) -> None:
    if args.field and not any('fields' in hint.reads for hint in model.hints.values()):
        warnings.warn('no hint of this model reads --field', HopmmWarning, stacklevel=1)


def warn_if_cut(question: str, finish_reason: str | None) -> None:
    if finish_reason == 'length':
        message = f'the answer to {question!r} was cut short; raise --max-new-tokens'
        warnings.warn(message, HopmmWarning, stacklevel=1)


def read_clip_arguments(args: Namespace) -> tuple[Any, dict[str, Any]]:
    """The footage and the fields. A fault in them or in the question shows before a model loads."""
    from hopmm.apis.inferencer import build_samples
    from hopmm.media import Footage, VideoSampling
    from hopmm.readers.values import as_cameras, as_fields, as_times

    labels = as_times(args.times), as_cameras(args.cameras)
    clip = Footage.of(args.files, args.start, args.end, *labels)
    build_samples(clip, args.question, VideoSampling(1))
    return clip, as_fields(args.field)
