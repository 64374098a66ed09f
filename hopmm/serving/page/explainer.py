"""Runs the model for the page, within the server's limits."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hopmm.analysis.explanation import Explanation
from hopmm.apis.inferencer import HoPInferencer
from hopmm.errors import UserError
from hopmm.media.footage import is_video
from hopmm.readers.findings.cells import PlainText
from hopmm.readers.values import as_fields
from hopmm.serving.batching import Batcher
from hopmm.serving.reading import RequestReader, check_fields, read_choices
from hopmm.serving.uploads import UploadedFile, check_count
from hopmm.structures import Frame

_FIELD = re.compile(r'\S.*?(?=\s+[^\s=]+=|\s*$)')  # a value may hold spaces


class Explainer:
    """Its text arguments are the page's boxes, as a visitor has filled them in."""

    def __init__(self, inferencer: HoPInferencer, batcher: Batcher, reader: RequestReader) -> None:
        self.inferencer, self.batcher, self.reader = inferencer, batcher, reader
        self.model, self.limits = inferencer.model, batcher.limits

    def explain(
        self,
        files: Sequence[tuple[str, Path]],
        question: str,
        fields: str = '',
        choices: str = '',
        cameras: Sequence[str] = (),
        times: Sequence[str] = (),
        history: Sequence[tuple[str, str]] = (),
    ) -> Explanation:
        """Answers about the files, each given by its name and where it is stored."""
        if not files:
            raise UserError('drop in frames or a video first')
        check_count(len(files), self.limits)  # before any is read into memory
        options: dict[str, Any] = dict(fields=_read_fields(fields), choices=read_choices(choices))
        with self.batcher.slot():
            uploads = (_as_upload(name, path.read_bytes()) for name, path in files)
            frames = self.reader.clip_of(uploads, times, cameras).frames()
            max_tokens = self.reader.default_tokens
            return self.batcher.run_alone(
                lambda: self.inferencer.explain(frames, question, max_tokens, history, **options)
            )

    def first_frame(self, name: str, content: bytes) -> Frame:
        return self.reader.clip_of([_as_upload(name, content)], (), ()).frames()[0]


def _as_upload(name: str, content: bytes) -> UploadedFile:
    return UploadedFile('video' if is_video(name) else 'image', name, content)


def _read_fields(text: str) -> dict[str, Any]:
    """A visitor's text names no file of the server's."""
    check_fields(text)
    fields = as_fields(_FIELD.findall(text))
    return {key: PlainText(v) if isinstance(v, str) else v for key, v in fields.items()}
