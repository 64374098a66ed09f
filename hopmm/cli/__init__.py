"""The `hopmm` command. Heavy imports wait until a command runs, so that `--help` is quick."""

from argparse import ArgumentParser
from collections.abc import Sequence

from hopmm.cli import asking, data, labelling, models, scoring, training
from hopmm.cli.options import add_subcommands
from hopmm.cli.running import flush_or_discard, run_command
from hopmm.version import __version__

_COMMANDS = {
    'ask': asking.define_ask,
    'label': labelling.define_label,
    'train': training.define_train,
    'test': training.define_test,
    'score': scoring.define_score,
    'compare': scoring.define_compare,
    'study': training.define_study,
    'data': data.define_data,
    'cache': training.define_cache,
    'explain': asking.define_explain,
    'export': models.define_export,
    'quantize': models.define_quantize,
    'serve': asking.define_serve,
    'check-base': models.define_check_base,
    'list': models.define_list,
    'env': models.define_env,
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = ArgumentParser(
        prog='hopmm', description='Question answering about driving scenes with Hints of Prompt.'
    )
    parser.add_argument('--version', action='version', version=__version__)
    add_subcommands(parser, _COMMANDS)
    try:
        args = parser.parse_args(argv)
    finally:
        flush_or_discard()  # --help and --version print and exit
    return run_command(args)
