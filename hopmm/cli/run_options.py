"""The arguments that `train` and `test` share."""

import ast
import os
import re
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from hopmm.errors import UserError


def add_run_arguments(parser: ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument(
        '--work-dir', help='the folder for logs and checkpoints (default: work_dirs/CONFIG)'
    )
    add_model_labels_argument(parser)
    add_trust_arguments(parser)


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


@contextmanager
def importing_named_code(args: Namespace) -> Iterator[None]:
    """Applies `--custom-imports` and `--trust-code`, in a command that has them."""
    with ExitStack() as stack:
        if modules := getattr(args, 'custom_imports', None):
            from hopmm.config.plugins import import_plugins

            import_plugins({'imports': modules})
        if getattr(args, 'trust_code', False):
            from hopmm.config.trust import trusting_code

            stack.enter_context(trusting_code())
        yield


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

    options = parse_options(args.cfg_options, '--cfg-options')
    cfg = load_config(args.config, options)
    for stage in ('train', 'val', 'test') if getattr(args, 'model_labels', False) else ():
        for dataset in dataset_configs(cfg.get(f'{stage}_dataloader')):
            dataset['model_labels'] = True
    # A tiny run must not use the real run's folder.
    is_trial = args.tiny and not cfg.get('work_dir')
    cfg.work_dir = args.work_dir or work_dir_of(cfg) + ('_tiny' if is_trial else '')
    if args.tiny:
        cfg.model = shrink(cfg.model)
        if (
            'load_from' not in options
            and cfg.get('load_from')
            and not os.path.exists(cfg.load_from)
        ):
            cfg.load_from = None  # an earlier stage that has not been trained yet
    return cfg


def parse_options(pairs: Sequence[str], flag: str) -> dict[str, Any]:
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

    if where.endswith('frame_label') and '{' in text and text[0] not in '\'"':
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


def once(result: str) -> str:
    """Returns `result` on rank 0 and an empty string elsewhere, so that it is printed once."""
    return result if os.environ.get('RANK', '0') == '0' else ''
