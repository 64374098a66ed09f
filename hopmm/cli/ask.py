"""Answer questions about one clip."""

import json
from argparse import ArgumentParser, Namespace

from hopmm.cli.model_options import (
    add_choices_argument,
    add_clip_arguments,
    add_engine_arguments,
    add_model_arguments,
    add_processor_argument,
    add_without_hints_argument,
    engine_options,
    read_clip_arguments,
    read_processor_argument,
    warn_if_cut,
    warn_of_unread_fields,
)


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        '-q',
        '--question',
        action='append',
        required=True,
        metavar='TEXT',
        help='a question; repeat the flag to ask several',
    )
    add_choices_argument(parser)
    add_model_arguments(parser)
    add_engine_arguments(parser)
    add_processor_argument(parser)
    add_without_hints_argument(parser)
    add_clip_arguments(parser)
    parser.add_argument(
        '--json',
        action='store_true',
        help='print a JSON list with each question, answer, finish_reason, log_prob, checkpoint '
        'and, for choices, probabilities',
    )


def run(args: Namespace) -> str:
    from hopmm.apis.inferencer import HoPInferencer
    from hopmm.readers.choices import as_choices

    clip, fields = read_clip_arguments(args)
    choices = as_choices(args.choices)
    options = {'processor': read_processor_argument(args), **engine_options(args)}
    options['without_hints'] = args.without_hints
    inferencer = HoPInferencer(args.model, args.weights, args.device, **options)
    warn_of_unread_fields(inferencer.model, args)
    results = inferencer(clip, args.question, args.max_new_tokens, fields=fields, choices=choices)
    for result in results:
        warn_if_cut(result['question'], result['finish_reason'])
    if args.json:
        named = {'checkpoint': inferencer.checkpoint or 'pretrained'}
        return json.dumps([each | named for each in results], indent=2, ensure_ascii=False)
    # These prints go to stderr, so that each line of stdout is one answer.
    for result in results if choices else ():
        shares = (f'{choice} {share:.1%}' for choice, share in result['probabilities'].items())
        print(result['question'], *shares, sep='  ')
    return '\n'.join(result['answer'] for result in results)
