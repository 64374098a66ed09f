"""The flags that several commands share, and how their values are read."""

import ast
import math
import os
import re
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from hopmm.cli.launchers import add_launcher_arguments, adopt_launcher
from hopmm.errors import UserError
from hopmm.utils.limits import ENDPOINT_WORKERS, ENGINE_TIMEOUT, MAX_FRAMES


def add_subcommands(
    parser: ArgumentParser, commands: Mapping[str, Callable[[ArgumentParser], None]]
) -> None:
    """Adds the commands. Each function sets its flags and `run`, and its docstring is the help."""
    subparsers = parser.add_subparsers(required=True, metavar='COMMAND')
    for name, define in commands.items():
        summary = str(define.__doc__).replace('%', '%%')  # argparse formats it
        define(subparsers.add_parser(name, help=summary, description=define.__doc__))


def add_run_arguments(parser: ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument(
        '--work-dir', help='the folder for logs and checkpoints (default: work_dirs/CONFIG)'
    )
    add_model_labels_argument(parser)
    add_trust_arguments(parser)
    add_launcher_arguments(parser)


def add_model_labels_argument(parser: ArgumentParser) -> None:
    parser.add_argument(
        '--model-labels',
        action='store_true',
        help='also use the answers of `hopmm label` that nobody has edited or ticked',
    )


def add_trust_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        '--custom-imports',
        action='append',
        metavar='MODULE',
        help='a plugin to import, such as one that a checkpoint needs; repeat the flag for several',
    )
    parser.add_argument(
        '--trust-code', action='store_true', help='run any code that the checkpoint names'
    )


def add_config_arguments(parser: ArgumentParser, default: str | None = None) -> None:
    parser.add_argument(
        'config',
        nargs='?' if default else None,
        default=default,
        help='a config file, or a name from `hopmm list`',
    )
    parser.add_argument(
        '--cfg-options',
        nargs='+',
        action='extend',
        default=[],
        metavar='KEY=VALUE',
        help='override config keys, such as model.fusion.balance=True or model.hints.semantic=None',
    )
    parser.add_argument(
        '--tiny',
        action='store_true',
        help='shrink the model to a few random layers, which need no pretrained weights',
    )


def read_config(args: Namespace) -> Any:
    from hopmm.apis.runs import work_dir_of
    from hopmm.config.components import dataset_configs
    from hopmm.config.loading import load_config
    from hopmm.models.tiny import shrink

    options = _parse_options(args.cfg_options, '--cfg-options')
    cfg = load_config(args.config, options)
    adopt_launcher(getattr(args, 'launcher', 'none'))
    for stage in ('train', 'val', 'test') if getattr(args, 'model_labels', False) else ():
        for dataset in dataset_configs(cfg.get(f'{stage}_dataloader')):
            dataset['model_labels'] = True
    # A tiny run must not use the real run's folder.
    is_trial = args.tiny and not cfg.get('work_dir')
    cfg.work_dir = args.work_dir or work_dir_of(cfg) + ('_tiny' if is_trial else '')
    if args.tiny:
        cfg.model = shrink(cfg.model)
        start = None if 'load_from' in options else cfg.get('load_from')
        if start and not os.path.exists(start):
            cfg.load_from = None  # an earlier stage that has not been trained yet
    return cfg


def add_model_arguments(
    parser: ArgumentParser, device: str = 'a GPU, if there is one', required: bool = True
) -> None:
    parser.add_argument(
        '--model',
        required=required,
        help='a name from `hopmm list`, a config, a checkpoint, an export, or the hub name or '
        'folder of a transformers VLM',
    )
    parser.add_argument('--weights', help='a checkpoint to load, if --model is a config')
    parser.add_argument('--device', help=f'the device, such as cpu or cuda:1 (default: {device})')
    add_trust_arguments(parser)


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


def add_question_argument(parser: Any, required: bool) -> None:
    parser.add_argument(
        '-q',
        '--question',
        action='append',
        required=required,
        metavar='TEXT',
        help='a question; repeat the flag to ask several',
    )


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
    options.merge_from_dict(_parse_options(args.processor, '--processor'))
    return options.to_dict()


def add_input_arguments(parser: ArgumentParser) -> None:
    """Adds the flags that say how the model reads a clip."""
    sampling = parser.add_mutually_exclusive_group()
    sampling.add_argument(
        '--frames',
        type=int,
        metavar='N',
        help="the number of frames to take from a video or a window (default: the model's)",
    )
    sampling.add_argument(
        '--fps',
        type=float,
        metavar='RATE',
        help="take this many frames a second instead, up to 32 in all or a server's --max-frames",
    )
    parser.add_argument(
        '--max-visual-tokens',
        type=int,
        metavar='N',
        help="the most tokens that a base may make of a clip, or 0 for any (default: the model's)",
    )
    add_processor_argument(parser)


def input_options(args: Namespace) -> dict[str, Any]:
    video: dict[str, Any] | None = None
    if args.frames is not None:
        if not 0 < args.frames <= MAX_FRAMES:
            raise UserError(f'--frames must be from 1 to {MAX_FRAMES}, not {args.frames}')
        video = {'num_frames': args.frames, 'max_frames': args.frames}
    if args.fps is not None:
        if not 0 < args.fps < math.inf:
            raise UserError(f'--fps must be a number above 0, not {args.fps}')
        video = {'fps': args.fps}
    processor = read_processor_argument(args)
    return {'processor': processor, 'video': video, 'max_visual_tokens': args.max_visual_tokens}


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


def add_endpoint_arguments(parser: ArgumentParser) -> None:
    group = parser.add_argument_group(
        'a served model',
        'The key is $OPENAI_API_KEY for https://api.openai.com, and $HOPMM_ENDPOINT_API_KEY for '
        'any other address. For a plain export, also name the model that it is of, which writes '
        'its prompts and its hints in words.',
    )
    group.add_argument(
        '--endpoint',
        metavar='URL',
        help='an OpenAI-compatible API, such as http://127.0.0.1:8000/v1, which gets the frames',
    )
    group.add_argument(
        '--endpoint-model', metavar='NAME', help="the model's name there, if it lists several"
    )
    group.add_argument(
        '--endpoint-workers',
        type=int,
        metavar='N',
        help=f'the number of parallel requests (default: {ENDPOINT_WORKERS})',
    )


def endpoint_options(args: Namespace) -> dict[str, Any]:
    return {key: getattr(args, key) for key in ('endpoint', 'endpoint_model', 'endpoint_workers')}


def add_field_argument(parser: ArgumentParser) -> None:
    parser.add_argument(
        '--field',
        action='append',
        default=[],
        metavar='COLUMN=VALUE',
        help='an extra column for a hint that reads it, such as findings=FILE; repeat the flag '
        'for several',
    )


def add_reading_arguments(parser: Any, prefix: str = '') -> None:
    parser.add_argument(
        f'--{prefix}format',
        help='table, llava, messages, lingoqa, drama, bddx or drivelm (default: detected)',
    )
    parser.add_argument(
        f'--{prefix}media-root',
        metavar='DIR',
        help="the folder that relative image and video paths start from (default: the file's "
        'folder)',
    )
    parser.add_argument(
        f'--{prefix}split', help="a BDD-X list, a part of DRAMA, or a workbook's sheet"
    )
    parser.add_argument(
        f'--{prefix}encoding',
        metavar='NAME',
        help="a text file's encoding, such as cp1251 or gbk (default: detected)",
    )


def reading_options(args: Namespace, prefix: str = '') -> dict[str, Any]:
    keys = ('format', 'media_root', 'split', 'encoding')
    flags = {'model_labels': True} if getattr(args, 'model_labels', False) else {}
    return {key: getattr(args, prefix + key, None) for key in keys} | flags


def add_judge_arguments(parser: ArgumentParser) -> None:
    group = parser.add_argument_group(
        'LLM judge',
        'For llm_judge and drivelm. The key is $OPENAI_API_KEY for https://api.openai.com, and '
        '$HOPMM_JUDGE_API_KEY for any other address.',
    )
    group.add_argument(
        '--judge-url',
        metavar='URL',
        help='an OpenAI-compatible API, such as http://127.0.0.1:8000/v1; the answers are sent '
        'there',
    )
    group.add_argument('--judge-model', metavar='NAME', help="the judge's model name at that URL")
    group.add_argument(
        '--judge-workers',
        type=int,
        metavar='N',
        help='the number of parallel requests (default: 8)',
    )
    group.add_argument(
        '--judge-cache',
        metavar='DIR',
        help="the folder that stores the judge's marks (default: ~/.cache/hopmm)",
    )


def judge_options(args: Namespace) -> dict[str, Any]:
    """Returns the judge's flags that were given, as arguments of `QAMetric`."""
    from hopmm.utils.chat_api import key_variable_of
    from hopmm.utils.urls import checked_url

    if args.judge_url is not None:
        # Check the URL before a test run saves it with its config.
        checked_url(args.judge_url, 'judge', key_variable_of('judge'))
    keys = ('judge_url', 'judge_model', 'judge_workers', 'judge_cache')
    return {key: value for key in keys if (value := getattr(args, key)) is not None}


def _parse_options(pairs: Sequence[str], flag: str) -> dict[str, Any]:
    options = {}
    for pair in pairs:
        key, equals, value = pair.partition('=')
        if not equals:
            raise UserError(f'{flag} {pair}: write it as KEY=VALUE')
        options[key] = _parse_value(f'{flag} {key}', value.strip())
    return options


def _parse_value(where: str, text: str) -> Any:
    """Parses a value as mmengine does, but keeps the spaces in a path or a phrase."""
    from mmengine.config import DictAction

    if where.endswith(('frame_label', 'template')) and '{' in text and text[0] not in '\'"':
        return text  # a template, whose commas do not separate list items
    if re.search(r'[^\s,(\[] +[^\s,)\]]', text):
        if ',' not in text and text[0] not in '([\'"':
            return text
        try:
            return ast.literal_eval(text)
        except (ValueError, SyntaxError) as error:
            raise UserError(
                f"{where}: quote the texts in {text} as in Python: ['a b', 'c']"
            ) from error
    try:
        return DictAction._parse_iterable(text)
    except AssertionError as error:
        raise UserError(f'{where}: the brackets in {text} do not pair') from error
