"""Runs the model for the page, within the server's limits."""

import re
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from starlette.concurrency import run_in_threadpool

from hopmm.analysis.explanation import Explanation
from hopmm.apis.inferencer import HoPInferencer
from hopmm.errors import UserError
from hopmm.media.footage import is_video
from hopmm.readers.findings.cells import PlainText
from hopmm.readers.values import as_fields, as_text
from hopmm.serving.batching import Batcher
from hopmm.serving.reading import RequestReader, check_fields, read_choices
from hopmm.serving.uploads import UploadedFile, check_count
from hopmm.structures import Frame

_BETWEEN_FIELDS = re.compile(r'\s(?=[^\s=]+=)')  # a value may hold spaces


class Explainer:
    """Its text arguments are the page's boxes, as a visitor has filled them in."""

    def __init__(self, inferencer: HoPInferencer, batcher: Batcher, reader: RequestReader) -> None:
        self.inferencer, self.batcher, self.reader = inferencer, batcher, reader
        self.model, self.limits = inferencer.model, batcher.limits

    async def explain(
        self,
        files: Sequence[tuple[str, Path]],
        question: str,
        fields: str = '',
        choices: str = '',
        cameras: Sequence[str] = (),
        times: Sequence[str] = (),
        history: Sequence[tuple[str, str]] = (),
    ) -> Explanation:
        """Answers about the files, each given by its name and where it is stored.

        The caller holds a place in the queue.
        """
        if not files:
            raise UserError('drop in frames or a video first')
        check_count(len(files), self.limits)  # before any is read into memory
        as_text(''.join([question, *chain(*history)]), 'question')  # bounds the time to tokenize
        options: dict[str, Any] = dict(fields=_read_fields(fields), choices=read_choices(choices))
        uploads = (_as_upload(name, path.read_bytes()) for name, path in files)
        frames = await run_in_threadpool(
            lambda: self.reader.clip_of(uploads, times, cameras).frames()
        )
        max_tokens = self.reader.default_tokens
        return await self.batcher.run_alone(
            lambda: self.inferencer.explain(frames, question, max_tokens, history, **options)
        )

    def first_frame(self, name: str, content: bytes) -> Frame:
        return self.reader.clip_of([_as_upload(name, content)], (), ()).frames()[0]


def _as_upload(name: str, content: bytes) -> UploadedFile:
    return UploadedFile('video' if is_video(name) else 'image', name, content)


def _read_fields(text: str) -> dict[str, Any]:
    """A visitor's text names no file of the server's."""
    check_fields(text)
    fields = as_fields([pair.strip() for pair in _BETWEEN_FIELDS.split(text) if pair.strip()])
    return {key: PlainText(v) if isinstance(v, str) else v for key, v in fields.items()}
