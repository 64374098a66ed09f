"""Serves a model: as an app for any ASGI server, or on a port."""

import asyncio
import logging
import os
import socket
import sys
from dataclasses import asdict
from ipaddress import ip_address
from pathlib import Path
from typing import Any

import torch
import uvicorn
from fastapi import FastAPI

from hopmm.apis.inferencer import HoPInferencer
from hopmm.engine.fingerprints import fingerprint_of
from hopmm.errors import UserError, import_extra
from hopmm.models.remote.llm import RemoteLLM
from hopmm.models.runtime import MemoryFeatureCache
from hopmm.serving.api import create_api
from hopmm.serving.batching import Batcher, EngineBatcher
from hopmm.serving.limits import Limits
from hopmm.serving.reading import RequestReader

_STOP_SECONDS = 30  # for running requests to finish, after SIGTERM or Ctrl-C


def create_app(
    inferencer: HoPInferencer,
    name: str = 'hopmm',
    api_key: str | None = None,
    ui: bool = False,
    limits: Limits | None = None,
) -> FastAPI:
    """Builds the app that serves a model through OpenAI's chat API, for any ASGI server.

    Args:
        inferencer: The model to serve. The app takes it over, so do not call it afterwards.
        name: The model's name in the API.
        api_key: The key that clients must send as a bearer token. By default none is needed.
        ui: Whether to add the web page at `/ui/`. It needs the extra `ui`.
        limits: The limits on requests, batches and the queue. By default they are `Limits()`.

    Returns:
        A FastAPI app with the routes `/v1/chat/completions`, `/v1/models`, `/health` and
            `/metrics`.

    Examples:
        >>> from fastapi.testclient import TestClient
        >>> from hopmm.apis.inferencer import HoPInferencer
        >>> from hopmm.serving.server import create_app
        >>> app = create_app(HoPInferencer('work_dirs/hop'), name='hop')
        >>> request = {'messages': [{'role': 'user', 'content': 'What does a red light mean?'}]}
        >>> with TestClient(app) as client:
        ...     reply = client.post('/v1/chat/completions', json=request).json()
        >>> reply['model'], reply['choices'][0]['message']['role']
        ('hop', 'assistant')
    """
    _check_key(api_key)
    limits = limits or Limits()
    with torch.no_grad():
        reader = RequestReader(inferencer.model, limits)
    is_remote = isinstance(inferencer.model.llm, RemoteLLM)
    batcher = (EngineBatcher if is_remote else Batcher)(inferencer.model, limits)
    folder = inferencer.checkpoint
    checkpoint = Path(folder).name if folder else None  # its path is not for clients
    app = create_api(batcher, reader, name, api_key, checkpoint, _about(inferencer.model, limits))
    if ui:
        _require_gradio()
        from hopmm.serving.page.explainer import Explainer
        from hopmm.serving.page.mounting import add_page

        add_page(app, Explainer(inferencer, batcher, reader), name, api_key)
    return app


def _about(model: Any, limits: Limits) -> dict[str, Any]:
    """What the model's card tells `--endpoint`, so that it asks as a local run would."""
    columns = model.columns_read
    own = {
        'video': asdict(model.video),
        'max_new_tokens': min(model.max_new_tokens, limits.max_tokens),
        'columns': None if columns is None else sorted(columns),
    }
    settings = [own, model.list_choices, model.clip_settings(True)]
    return {'root': fingerprint_of(model, settings), 'hopmm': own}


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
    allow_no_key: bool = False,
    video: dict | None = None,
    max_visual_tokens: int | None = None,
) -> None:
    """Loads a model and serves it until the process is interrupted, as `hopmm serve` does.

    Args:
        model: A model name, a config file, a checkpoint, a work folder or an export, as for
            `HoPInferencer`.
        weights: A checkpoint to load, if `model` is a config.
        device: The device to run on. By default it is a GPU, if there is one.
        host: The address to listen on. One that other machines can reach needs a key.
        port: The port to listen on. With 0, a free port is chosen.
        name: The model's name in the API. By default it is the last part of `model`.
        api_key: The key that clients must send as a bearer token. By default it is
            `$HOPMM_API_KEY`, if that is set.
        ui: Whether to add the web page at `/ui/`. It needs the extra `ui`.
        limits: The limits on requests, batches and the queue. By default they are `Limits()`.
        cache_gb: The size of the frames' feature cache, in GB. By default it is the config's, or 4.
        compile: Whether to use `torch.compile`. By default the config decides.
        processor: Options for a base model's image processor, which replace `model.processor`.
        engine_url: The URL of a vLLM server that runs this export's LLM, which is then not loaded.
        engine_timeout: How many seconds to wait for each token from that server. By default 60.
        allow_no_key: Whether to listen on any `host` without a key, open to all who can reach it.
        video: How frames are sampled from a video. It replaces `model.video`.
        max_visual_tokens: The most tokens that a base may make of a clip. It replaces the model's.

    Examples:
        ```python
        from hopmm.serving.limits import Limits
        from hopmm.serving.server import serve

        serve('work_dirs/hop', port=8000, ui=True, limits=Limits(max_batch=16))
        ```
    """
    api_key = os.environ.get('HOPMM_API_KEY') if api_key is None else api_key
    _check_key(api_key)
    if ui:
        _require_gradio()  # before the model loads
    with _bind(host, port, may_be_public=bool(api_key) or allow_no_key) as listener:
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
            video=video,
            max_visual_tokens=max_visual_tokens,
        )
        if cache is not None:
            cache.on_device = inferencer.model.feature_cache.on_device
            inferencer.model.feature_cache = cache
        app = create_app(inferencer, name, api_key, ui, limits)
        url = f'http://{f"[{host}]" if ":" in host else host}:{listener.getsockname()[1]}'
        page = f', and its page at {url}/ui/' if ui else ''
        print(f'Serving {name} at {url}/v1{page}', file=sys.stderr, flush=True)
        settings = uvicorn.Config(app, log_level='warning', timeout_graceful_shutdown=_STOP_SECONDS)
        logging.getLogger('uvicorn.error').addFilter(_is_no_cancellation)
        uvicorn.Server(settings).run([listener])


def _is_no_cancellation(record: logging.LogRecord) -> bool:
    """uvicorn says when it cancels requests to stop, and would add a traceback for each."""
    return not (record.exc_info and isinstance(record.exc_info[1], asyncio.CancelledError))


def _require_gradio() -> None:
    import_extra('gradio', 'ui', 'the web page')


def _check_key(api_key: str | None) -> None:
    if api_key is not None and not api_key.strip():
        raise UserError('the API key is empty, which would let anyone in; set one, or unset it')


def _bind(host: str, port: int, may_be_public: bool) -> socket.socket:
    """Opens the socket. It is called before the model loads, so that a refusal comes early."""
    family = socket.AF_INET6 if ':' in host else socket.AF_INET
    listener = socket.socket(family, proto=socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, os.name == 'posix')
    try:
        # A name is resolved once, so the address that is checked is the one that is bound.
        address, _, *scope = socket.getaddrinfo(host or '0.0.0.0', None, family)[0][4]
        if may_be_public or ip_address(address).is_loopback:
            listener.bind((address, port, *scope))
            listener.listen()
            return listener
        fault = (
            'other machines could reach it without a key; set HOPMM_API_KEY or --api-key, or let '
            'anyone in with --allow-no-key (allow_no_key=True in Python)'
        )
    except (OSError, OverflowError, UnicodeError) as error:
        fault = f'{str(error).rstrip(".")}; see --host and --port'
    listener.close()
    raise UserError(f'cannot listen on {host}:{port}: {fault}')
