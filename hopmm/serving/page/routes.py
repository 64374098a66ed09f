"""What the page's script asks of the server. Nothing of a visit is kept here but its files."""

import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

from fastapi import APIRouter, Query, Request
from fastapi.responses import Response
from pydantic import BaseModel, Field
from starlette.concurrency import run_in_threadpool

from hopmm.analysis.explanation import Explanation
from hopmm.errors import UserError
from hopmm.media import Footage
from hopmm.serving.api import HoldingStream, read_body, unless_the_client_leaves
from hopmm.serving.batching import as_api_error
from hopmm.serving.page import views
from hopmm.serving.page.explainer import Explainer
from hopmm.serving.page.store import UploadStore
from hopmm.serving.protocol import parse_body
from hopmm.utils.limits import MAX_FRAMES

_LINES = 'application/x-ndjson'


class _File(BaseModel):
    token: str
    name: str
    camera: str
    time: str


class _Question(BaseModel):
    files: list[_File] = Field(max_length=MAX_FRAMES)
    question: str
    choices: str
    fields: str
    history: list[tuple[str, str]] = Field(max_length=500)


def page_routes(explainer: Explainer, store: UploadStore) -> APIRouter:
    router, max_mb = APIRouter(), explainer.limits.max_body_mb

    @router.post('/upload')
    async def upload(request: Request, name: str, beside: Sequence[str] = Query(())) -> dict:
        """Keeps a file that can be read, and that can share a clip with the files `beside` it."""
        with explainer.batcher.slot():
            content = await read_body(request, max_mb, 'application/octet-stream')
            try:
                Footage.of([*beside, name])  # a video is alone
                frame = await run_in_threadpool(explainer.first_frame, name, content)
                token = await run_in_threadpool(store.add, content)
            except Exception as error:
                raise as_api_error(error) from None
        return {'token': token, 'thumbnail': views.thumbnail(frame)}

    @router.post('/ask')
    async def ask(request: Request) -> Response:
        with ExitStack() as held:
            held.enter_context(explainer.batcher.slot())
            asked = parse_body(_Question, await read_body(request, max_mb))
            found = [(file, store.find(file.token)) for file in asked.files]
            if gone := [file for file, path in found if not path]:
                names = ', '.join(file.name for file in gone)
                message = f'The upload has expired; drop it in again ({names}).'
                expired = {'error': message, 'expired': [file.token for file in gone]}
                return Response(_line(expired), media_type=_LINES)
            files = [(file.name, path) for file, path in found if path]
            seen = await unless_the_client_leaves(request, _explain(explainer, files, asked))
            parts = _reply(seen, [name for name, _ in files])
            return HoldingStream(map(_line, parts), _LINES, held.pop_all())

    return router


async def _explain(explainer: Explainer, files: Sequence, asked: _Question) -> Explanation:
    try:
        labels = _labels(asked.files, 'camera'), _labels(asked.files, 'time')
        typed = asked.question, asked.fields, asked.choices
        return await explainer.explain(files, *typed, *labels, asked.history)
    except Exception as error:
        raise as_api_error(error) from None


def _reply(seen: Explanation, names: Sequence[str]) -> Iterator[dict[str, Any]]:
    """Yields the answer, and then its pictures, which are slow to draw. An error ends it early."""
    try:
        frames = views.captioned_frames(seen, names)
        yield {
            'answer': seen.answer,
            'frames': views.render('strip', frames),
            'reply': views.render('reply', seen),
        }
        yield {'panels': views.panels(seen, frames)}
    except Exception as error:
        yield {'error': str(as_api_error(error))}


def _line(part: dict[str, Any]) -> str:
    return f'{json.dumps(part)}\n'


def _labels(files: Sequence[_File], kind: str) -> list[str]:
    """Returns each file's camera or time, or nothing if no file has one."""
    labels = [getattr(file, kind).strip() for file in files]
    if any(labels) and not all(labels):
        name = files[labels.index('')].name
        raise UserError(f'{name} has no {kind}; give one for each file, or for none')
    return labels if any(labels) else []
