"""The web page: frames or a video in, the answer and its pictures out."""

import io
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fastapi import FastAPI
from fastapi.responses import PlainTextResponse, RedirectResponse
from PIL import Image
from starlette.datastructures import MutableHeaders

from hopmm.apis.inferencer import HoPInferencer
from hopmm.errors import EngineError, UserError
from hopmm.extras import import_extra
from hopmm.findings.cells import PlainText
from hopmm.media import Footage
from hopmm.media.footage import is_video
from hopmm.media.video import count_frames, read_video
from hopmm.readers.values import as_fields
from hopmm.serving.api import is_the_key
from hopmm.serving.batching import Batcher
from hopmm.serving.protocol import ApiError
from hopmm.serving.reading import RequestReader
from hopmm.structures import Frame
from hopmm.visualization.panels import draw_explanation

gr = import_extra('gradio', 'ui', 'the web page')

_PATH = '/ui'
# Gradio has many more, some of which fetch URLs or run programs for a client.
_ROUTES = re.compile(
    rf'{_PATH}/?(|config|login|theme\.css|favicon\.ico|(assets|static|svelte)/.*'
    r'|gradio_api/(info|upload|upload_progress|queue/join|queue/data|heartbeat/\w+|file=(?!https?:).*))'
)
_FIELD = re.compile(r'\S.*?(?=\s+[^\s=]+=|\s*$)')  # a value may hold spaces
_NOTHING_FROM_OUTSIDE = "default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:"


def add_page(
    app: FastAPI,
    inferencer: HoPInferencer,
    batcher: Batcher,
    reader: RequestReader,
    name: str,
    api_key: str | None,
) -> None:
    def answer(files: list[str] | None, question: str, fields: str | None) -> tuple[str, list]:
        try:
            with batcher.slot():
                frames = _read_uploads(files or [], inferencer, reader)
                options = reader.default_tokens, None, _read_fields(fields or '')
                seen = batcher.run_alone(lambda: inferencer.explain(frames, question, *options))
        except EngineError as error:  # its address is not for visitors
            return f"No answer: the LLM's engine {error.fault}", []
        except (UserError, ApiError) as error:
            cause = str(error).replace(f'{Path(files[0]).parent}/', '') if files else error
            return f'No answer: {cause}', []  # here it stays text; Gradio's pop-ups take HTML
        return seen.answer, [_rendered(draw_explanation(seen, n)) for n in range(len(frames))]

    reads_fields = any('fields' in hint.reads for hint in inferencer.model.hints.values())
    with gr.Blocks(
        title='hopmm', analytics_enabled=False, fill_width=True, delete_cache=(600, 3600)
    ) as page:
        with gr.Row():
            with gr.Column(scale=1):
                files = gr.File(label='Frames, in order, or one video', file_count='multiple')
                question = gr.Textbox(label='Question', info=f'for {name}', max_lines=1)
                fields = gr.Textbox(label='Fields', info='COLUMN=VALUE ...', visible=reads_fields)
                button = gr.Button('Ask', variant='primary')
                reply = gr.Textbox(label='Answer', interactive=False, lines=2)
            pictures = gr.Gallery(
                label='Hints and attention',
                scale=3,
                columns=1,
                height='90vh',
                object_fit='contain',
                format='png',
                interactive=False,
                buttons=['download', 'fullscreen'],
            )
        gr.on([button.click, question.submit], answer, [files, question, fields], [reply, pictures])
    for block in page.blocks.values():
        block.async_move_resource_to_block_cache = _refusing_urls(block)

    gr.mount_gradio_app(
        app,
        page.queue(max_size=batcher.limits.max_queue, api_open=False),
        _PATH,
        auth=(lambda _, password: is_the_key(password, api_key)) if api_key else None,
        auth_message='Any name will do. The password is the API key.',
        max_file_size=batcher.limits.max_body_mb * 10**6,
        theme=gr.themes.Default(font=['system-ui', 'sans-serif'], font_mono=['monospace']),
        footer_links=[],
        run_history=False,
        ssr_mode=False,
        enable_monitoring=False,
        show_error=False,
    )
    app.add_middleware(_Fence)
    app.get('/')(lambda: RedirectResponse(f'{_PATH}/'))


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


def _read_fields(text: str) -> dict[str, Any]:
    """A visitor's text names no file of the server's."""
    fields = as_fields(_FIELD.findall(text))
    return {key: PlainText(v) if isinstance(v, str) else v for key, v in fields.items()}


def _read_uploads(files: Sequence[str], model: HoPInferencer, reader: RequestReader) -> list[Frame]:
    if not files:
        raise UserError('drop in frames or a video first')
    if not any(map(is_video, files)):
        reader.check_count(len(files))
        return reader.decode([Path(file).read_bytes() for file in files])
    footage, sampling = Footage.of(files), model.model.video
    reader.check_count(count := count_frames(footage, sampling))
    return read_video(footage, sampling, max_pixels=reader.limits.max_megapixels * 10**6 // count)


def _rendered(figure: Any) -> Image.Image:
    png = io.BytesIO()
    figure.savefig(png, format='png')
    return Image.open(png)
