"""Serve a model through an OpenAI-compatible chat API. --ui adds a web page."""

from argparse import ArgumentParser, Namespace
from dataclasses import fields

from hopmm.cli.model_options import (
    add_engine_arguments,
    add_model_arguments,
    add_processor_argument,
    engine_options,
    read_processor_argument,
)
from hopmm.serving.limits import Limits
from hopmm.utils.extras import import_extra


def add_arguments(parser: ArgumentParser) -> None:
    add_model_arguments(parser)
    add_engine_arguments(parser)
    add_processor_argument(parser)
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


def run(args: Namespace) -> str:
    limits = Limits(**{limit.name: getattr(args, limit.name) for limit in fields(Limits)})
    for module in ('fastapi', 'uvicorn'):
        import_extra(module, 'ui' if args.ui else 'serve', 'hopmm serve')
    from hopmm.serving.server import serve

    where = {'host': args.host, 'port': args.port, 'device': args.device, 'cache_gb': args.cache_gb}
    serve(
        args.model,
        args.weights,
        name=args.name,
        api_key=args.api_key,
        allow_no_key=args.allow_no_key,
        ui=args.ui,
        limits=limits,
        compile=args.compile,
        processor=read_processor_argument(args),
        **where,
        **engine_options(args),
    )
    return ''
