"""Answer questions about one clip."""

import json
from argparse import ArgumentParser, Namespace


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        'files', nargs='+', metavar='FILE', help="a video, or the clip's frames in order"
    )
    parser.add_argument('--start', type=float, metavar='SECONDS', help='of the clip in the video')
    parser.add_argument('--end', type=float, metavar='SECONDS')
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
    from hopmm.media import Footage, VideoSampling

    clip = Footage.of(args.files, args.start, args.end)
    build_samples(clip, args.question, VideoSampling(1))  # fails before the model loads
    inferencer = HoPInferencer(args.model, args.weights, args.device)
    results = inferencer(clip, args.question, args.max_new_tokens)
    if args.json:
        return json.dumps(results, indent=2, ensure_ascii=False)
    return '\n'.join(result['answer'] for result in results)
