import base64
import io
import socket
import threading
import time
from contextlib import contextmanager

import torch
import uvicorn
from mmengine.config import Config
from PIL import Image

from hopmm import HoPInferencer
from hopmm.models.tiny import shrink
from hopmm.serving.limits import Limits
from hopmm.serving.server import create_app
from tests.helpers import SMALL_PARTS, wake_fusion


def tiny_inferencer(**changes):
    torch.manual_seed(0)
    ask = HoPInferencer(Config(dict(model=shrink(SMALL_PARTS | changes), precision='fp32')))
    wake_fusion(ask.model)
    return ask


@contextmanager
def serving(inferencer, api_key=None, ui=False, port=0, **limits):
    """A real server on this machine, by default on a free port. Gives its address."""
    app = create_app(inferencer, 'tiny', api_key, ui, Limits(**limits))
    # uvicorn's own log_config would close the file of an earlier test's mmengine logger.
    config = uvicorn.Config(app, log_config=None, log_level='warning', timeout_graceful_shutdown=2)
    server = uvicorn.Server(config)
    with socket.create_server(('127.0.0.1', port)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        wait_until(lambda: server.started)
        try:
            yield f'http://127.0.0.1:{listener.getsockname()[1]}'
        finally:
            server.should_exit = True
            thread.join(60)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def image_part(pixels=None, url=None, format='PNG'):
    if url is None:
        file = io.BytesIO()
        Image.fromarray(pixels).save(file, format)
        url = f'data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}'
    return {'type': 'image_url', 'image_url': {'url': url}}


def user(text, *images):
    parts = [image if isinstance(image, dict) else image_part(image) for image in images]
    return {'role': 'user', 'content': [*parts, {'type': 'text', 'text': text}]}
