"""The arguments that name an LLM judge."""

from argparse import ArgumentParser, Namespace
from typing import Any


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
    from hopmm.evaluation.llm_judge import API_KEY
    from hopmm.utils.urls import checked_url

    if args.judge_url is not None:
        # Check the URL before a test run saves it with its config.
        checked_url(args.judge_url, 'judge', API_KEY)
    keys = ('judge_url', 'judge_model', 'judge_workers', 'judge_cache')
    return {key: value for key in keys if (value := getattr(args, key)) is not None}
