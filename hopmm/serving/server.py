import os
import socket
import sys
from pathlib import Path

import torch
import uvicorn
from fastapi import FastAPI

from hopmm.apis.inferencer import HoPInferencer
from hopmm.errors import UserError
from hopmm.models.remote import RemoteLLM
from hopmm.runtime import MemoryFeatureCache
from hopmm.serving.api import create_api
from hopmm.serving.batching import Batcher, EngineBatcher
from hopmm.serving.limits import Limits
from hopmm.serving.reading import RequestReader


def create_app(
    inferencer: HoPInferencer,
    name: str = 'hopmm',
    api_key: str | None = None,
    ui: bool = False,
    limits: Limits | None = None,
) -> FastAPI:
    """For any ASGI server. Nothing else may use the inferencer from then on."""
    limits = limits or Limits()
    with torch.no_grad():
        reader = RequestReader(inferencer.model, limits)
    is_remote = isinstance(inferencer.model.llm, RemoteLLM)
    batcher = (EngineBatcher if is_remote else Batcher)(inferencer.model, limits)
    app = create_api(batcher, reader, name, api_key)
    if ui:
        from hopmm.serving.page import add_page

        add_page(app, inferencer, batcher, reader, name, api_key)
    return app


def serve(
    model: str | os.PathLike,
    weights: str | os.PathLike | None = None,
    device: str | None = None,
    host: str = '127.0.0.1',
    port: int = 8000,
    name: str | None = None,
    api_key: str | None = None,
    ui: bool = False,
    limits: Limits | None = None,
    cache_gb: float | None = None,
    compile: bool | None = None,
    processor: dict | None = None,
    engine_url: str | None = None,
    engine_timeout: float | None = None,
) -> None:
    """Runs until it is interrupted. A port of 0 takes a free one."""
    if api_key == '':
        raise UserError('the API key is empty, which would let anyone in; set one, or unset it')
    if ui:
        import hopmm.serving.page  # noqa: F401  (a missing extra shows before the model loads)
    with _bind(host, port) as listener:
        name = name or Path(model).resolve().name.removesuffix('.py')
        cache = None if cache_gb is None else MemoryFeatureCache(cache_gb)
        inferencer = HoPInferencer(
            model,
            weights,
            device,
            compile=compile,
            processor=processor,
            engine_url=engine_url,
            engine_timeout=engine_timeout,
        )
        if cache is not None:
            cache.on_device = inferencer.model.feature_cache.on_device
            inferencer.model.feature_cache = cache
        app = create_app(inferencer, name, api_key, ui, limits)
        url = f'http://{f"[{host}]" if ":" in host else host}:{listener.getsockname()[1]}'
        page = f', and its page at {url}/ui/' if ui else ''
        print(f'Serving {name} at {url}/v1{page}', file=sys.stderr, flush=True)
        settings = uvicorn.Config(app, log_level='warning', timeout_graceful_shutdown=30)
        uvicorn.Server(settings).run([listener])


def _bind(host: str, port: int) -> socket.socket:
    """Before the model loads, so that a taken port shows at once."""
    listener = socket.socket(
        socket.AF_INET6 if ':' in host else socket.AF_INET, proto=socket.IPPROTO_TCP
    )
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, os.name == 'posix')
    try:
        listener.bind((host, port))
        listener.listen()
    except (OSError, OverflowError) as error:
        listener.close()
        raise UserError(
            f'cannot listen on {host}:{port} ({error}); see --host and --port'
        ) from error
    return listener
