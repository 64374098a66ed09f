"""Puts the page on the server, with only the routes that it needs."""

import io
import re
from pathlib import Path
from typing import Any

import gradio as gr
from fastapi import Depends, FastAPI, Form, Request
from fastapi.responses import PlainTextResponse, RedirectResponse
from fastapi.security import OAuth2PasswordRequestForm
from gradio.utils import get_upload_folder
from PIL import Image
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import MutableHeaders

from hopmm.analysis.explanation import Explanation
from hopmm.serving.api import is_the_key
from hopmm.serving.batching import as_api_error
from hopmm.serving.page.explainer import Explainer
from hopmm.serving.page.routes import page_routes
from hopmm.serving.page.store import KEEP_SECONDS, SWEEP_SECONDS, UploadStore
from hopmm.serving.page.views import blank_page
from hopmm.serving.protocol import ApiError
from hopmm.visualization.panels import draw_explanation

_PATH = '/ui'
# Gradio has many more, some of which fetch URLs or run programs for a client.
_ROUTES = re.compile(
    rf'{_PATH}/?(|config|login|theme\.css|favicon\.ico|(assets|static|svelte|page)/.*|gradio_api/'
    r'(info|upload|queue/join|queue/data|heartbeat/\w+|file=(?!https?:).*))'
)
_NOTHING_FROM_OUTSIDE = "default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:"


def add_page(app: FastAPI, explainer: Explainer, name: str, api_key: str | None) -> None:
    store = UploadStore(Path(get_upload_folder(), 'hopmm'))
    with gr.Blocks(
        title='hopmm',
        analytics_enabled=False,
        fill_width=True,
        delete_cache=(SWEEP_SECONDS, KEEP_SECONDS),
    ) as page:
        _add_answer_endpoint(explainer)
        html = blank_page(name, explainer.model, explainer.limits)
        script = Path(__file__).with_name('page.js').read_text('utf-8')
        gr.HTML(html, js_on_load=script, apply_default_css=False, elem_classes='view')
    block: Any
    for block in page.blocks.values():
        block.async_move_resource_to_block_cache = _refusing_urls(block)

    async def require_login(request: Request) -> None:
        if not await mount.app.is_authenticated(request):
            raise ApiError(401, 'sign in again')

    routes = page_routes(explainer, store)
    app.include_router(routes, prefix=f'{_PATH}/page', dependencies=[Depends(require_login)])
    gr.mount_gradio_app(
        app,
        page.queue(max_size=explainer.limits.max_queue, api_open=False),
        _PATH,
        auth=(lambda _, password: is_the_key(password, api_key)) if api_key else None,
        auth_message='The password is the API key. No name is needed.',
        max_file_size=explainer.limits.max_body_mb * 10**6,
        theme=gr.themes.Default(font=['system-ui', 'sans-serif'], font_mono=['monospace']),
        css_paths=Path(__file__).with_name('style.css'),
        footer_links=[],
        run_history=False,
        ssr_mode=False,
        enable_monitoring=False,
        show_error=False,
        app_kwargs={'lifespan': lambda _: store.sweeping()},
    )
    mount: Any = app.routes[-1]
    mount.app.dependency_overrides[OAuth2PasswordRequestForm] = _login_without_name
    app.add_middleware(_Fence)
    app.get('/')(lambda: RedirectResponse(f'{_PATH}/'))


def _add_answer_endpoint(explainer: Explainer) -> None:
    """Adds `/answer`, for `gradio_client`. Call it inside `gr.Blocks`."""

    async def answer(
        files: list[str] | None, question: str, fields: str | None
    ) -> tuple[str, list]:
        named = [(path.name, path) for path in map(Path, files or [])]
        try:
            with explainer.batcher.slot():
                seen = await explainer.explain(named, question or '', fields or '')
                return seen.answer, await run_in_threadpool(_pictures_of, seen)
        except Exception as error:
            return f'No answer: {as_api_error(error)}', []

    with gr.Group(visible=False):
        inputs = [gr.File(file_count='multiple'), gr.Textbox(), gr.Textbox()]
        pictures = gr.Gallery(label='Hints and attention', format='png')
        gr.Button().click(answer, inputs, [gr.Textbox(label='Answer'), pictures])


def _pictures_of(seen: Explanation) -> list[Image.Image]:
    files = [io.BytesIO() for _ in seen.frames]
    for number, png in enumerate(files):
        draw_explanation(seen, number).savefig(png, format='png')
    return list(map(Image.open, files))


def _login_without_name(password: str = Form('')) -> OAuth2PasswordRequestForm:
    """Gradio's own form requires a name, and its page says nothing when one is missing."""
    return OAuth2PasswordRequestForm(username='visitor', password=password)


class _Fence:
    """Lets only the page's own routes through, and tells the browser to load nothing else."""

    def __init__(self, app: Any) -> None:
        self.app = app

    async def __call__(self, scope: dict, receive: Any, send: Any) -> None:
        async def send_with_policy(message: Any) -> None:
            if message['type'] == 'http.response.start':
                MutableHeaders(scope=message)['Content-Security-Policy'] = _NOTHING_FROM_OUTSIDE
            await send(message)

        path = scope.get('path', '')
        if not path.startswith(_PATH):
            await self.app(scope, receive, send)
        else:
            app = self.app if _ROUTES.fullmatch(path) else PlainTextResponse('Not Found', 404)
            await app(scope, receive, send_with_policy)


def _refusing_urls(block: Any) -> Any:
    """Gradio would download a URL that a client sends in place of an upload."""
    move = block.async_move_resource_to_block_cache

    async def move_a_file(path: Any) -> Any:
        if '://' in str(path):
            raise gr.Error('Upload the file; no URL is opened.', print_exception=False)
        return await move(path)

    return move_a_file
