"""The arguments of commands that load a model, and of those that ask it about a clip."""

import warnings
from argparse import ArgumentParser, Namespace
from typing import Any

from hopmm.cli.run_options import add_trust_arguments, parse_options
from hopmm.errors import HopmmWarning
from hopmm.utils.limits import ENGINE_TIMEOUT


def add_model_arguments(parser: ArgumentParser, device: str = 'a GPU, if there is one') -> None:
    parser.add_argument(
        '--model',
        required=True,
        help='a name from `hopmm list`, a config, a checkpoint, an export, or the hub name or '
        'folder of a transformers VLM',
    )
    parser.add_argument('--weights', help='a checkpoint to load, if --model is a config')
    parser.add_argument('--device', help=f'the device, such as cpu or cuda:1 (default: {device})')
    add_trust_arguments(parser)


def add_without_hints_argument(parser: ArgumentParser) -> None:
    parser.add_argument(
        '--without-hint',
        action='append',
        default=[],
        dest='without_hints',
        metavar='NAME',
        help='leave out a hint, such as scene, of a model trained with hint_dropout',
    )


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
        '--engine-url',
        metavar='URL',
        help="the address of a vLLM server that runs this export's LLM",
    )
    parser.add_argument(
        '--engine-timeout',
        type=float,
        metavar='SECONDS',
        help=f'how long to wait for each token from that server (default: {ENGINE_TIMEOUT})',
    )


def engine_options(args: Namespace) -> dict[str, Any]:
    return {'engine_url': args.engine_url, 'engine_timeout': args.engine_timeout}


def add_choices_argument(parser: ArgumentParser) -> None:
    parser.add_argument(
        '--choices',
        nargs='+',
        action='extend',
        metavar='ANSWER',
        help="the possible answers; the most likely is chosen, and each one's probability is given",
    )


def add_length_argument(parser: ArgumentParser) -> None:
    parser.add_argument(
        '--max-new-tokens',
        type=int,
        metavar='N',
        help="the maximum length of an answer, in tokens (default: the config's)",
    )


def add_field_argument(parser: ArgumentParser) -> None:
    parser.add_argument(
        '--field',
        action='append',
        default=[],
        metavar='COLUMN=VALUE',
        help='an extra column for a hint that reads it, such as findings=FILE; repeat the flag '
        'for several',
    )


def add_clip_arguments(parser: ArgumentParser) -> None:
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
    """Returns the footage and the fields. Checks them and the question before a model loads."""
    from hopmm.apis.arguments import build_samples
    from hopmm.media import Footage, VideoSampling
    from hopmm.readers.values import as_cameras, as_fields, as_times

    labels = as_times(args.times), as_cameras(args.cameras)
    clip = Footage.of(args.files, args.start, args.end, *labels)
    build_samples(clip, args.question, VideoSampling(1))
    return clip, as_fields(args.field)
