"""Answer questions about one clip."""

import json
from argparse import ArgumentParser, Namespace


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument('files', nargs='+', metavar='FILE', help="the clip's frames, in order")
    parser.add_argument(
        '-q', '--question', action='append', required=True, metavar='TEXT', help='may be repeated'
    )
    parser.add_argument(
        '--model', required=True, help='a name from `hopmm list`, a config, or a checkpoint folder'
    )
    parser.add_argument('--weights', help='a checkpoint for the config')
    parser.add_argument('--device', help='such as cpu or cuda:1 (default: a GPU, if there is one)')
    parser.add_argument('--max-new-tokens', type=int, default=128, metavar='N')
    parser.add_argument('--json', action='store_true', help='print [{"question", "answer"}, ...]')


def run(args: Namespace) -> str:
    from hopmm.apis.inferencer import HoPInferencer, build_samples

    frames = build_samples(args.files, args.question)[0].frames  # fails before the model loads
    inferencer = HoPInferencer(args.model, args.weights, args.device)
    results = inferencer(frames, args.question, args.max_new_tokens)
    if args.json:
        return json.dumps(results, indent=2, ensure_ascii=False)
    return '\n'.join(result['answer'] for result in results)
