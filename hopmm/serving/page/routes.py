"""What the page's script asks of the server. Nothing of a visit is kept here but its files."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from fastapi import APIRouter, Query, Request
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, ValidationError
from starlette.concurrency import run_in_threadpool

from hopmm.errors import UserError, first_line
from hopmm.media import Footage
from hopmm.serving.api import read_body
from hopmm.serving.batching import as_api_error
from hopmm.serving.page import views
from hopmm.serving.page.explainer import Explainer
from hopmm.serving.page.store import UploadStore
from hopmm.serving.protocol import ApiError


class _File(BaseModel):
    token: str
    name: str
    camera: str
    time: str


class _Question(BaseModel):
    files: list[_File]
    question: str
    choices: str
    fields: str
    history: list[tuple[str, str]]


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
    async def ask(request: Request) -> StreamingResponse:
        try:
            asked = _Question.model_validate_json(await read_body(request, max_mb))
        except ValidationError as error:
            raise ApiError(400, first_line(error)) from error
        lines = (f'{json.dumps(part)}\n' for part in _reply(asked, explainer, store))
        return StreamingResponse(lines, media_type='application/x-ndjson')

    return router


def _reply(asked: _Question, explainer: Explainer, store: UploadStore) -> Iterator[dict[str, Any]]:
    """Yields the answer, and then its pictures, which are slow to draw. An error ends it early."""
    files = [(file.name, path) for file in asked.files if (path := store.find(file.token))]
    if len(files) < len(asked.files):
        gone = [file for file in asked.files if not store.find(file.token)]
        message = f'The upload has expired; drop it in again ({", ".join(f.name for f in gone)}).'
        yield {'error': message, 'expired': [file.token for file in gone]}
        return
    try:
        labels = _labels(asked.files, 'camera'), _labels(asked.files, 'time')
        typed = asked.question, asked.fields, asked.choices
        seen = explainer.explain(files, *typed, *labels, asked.history)
        frames = views.captioned_frames(seen, [file.name for file in asked.files])
        yield {
            'answer': seen.answer,
            'frames': views.render('strip', frames),
            'reply': views.render('reply', seen),
        }
        yield {'panels': views.panels(seen, frames)}
    except Exception as error:
        yield {'error': str(as_api_error(error))}


def _labels(files: Sequence[_File], kind: str) -> list[str]:
    """Returns each file's camera or time, or nothing if no file has one."""
    labels = [getattr(file, kind).strip() for file in files]
    if any(labels) and not all(labels):
        name = files[labels.index('')].name
        raise UserError(f'{name} has no {kind}; give one for each file, or for none')
    return labels if any(labels) else []
