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
        files: Sequence[Path],
        question: str,
        fields: str = '',
        choices: str = '',
        cameras: str = '',
        times: str = '',
        history: Sequence[tuple[str, str]] = (),
    ) -> Explanation:
        options: dict[str, Any] = dict(fields=_read_fields(fields), choices=read_choices(choices))
        with self.batcher.slot():
            frames, max_tokens = self.read_frames(files, cameras, times), self.reader.default_tokens
            return self.batcher.run_alone(
                lambda: self.inferencer.explain(frames, question, max_tokens, history, **options)
            )

    def read_frames(self, files: Sequence[Path], cameras: str = '', times: str = '') -> list[Frame]:
        if not files:
            raise UserError('drop in frames or a video first')
        check_count(len(files), self.limits)  # before any is read into memory
        uploads = (
            UploadedFile('video' if is_video(file.name) else 'image', file.name, file.read_bytes())
            for file in files
        )
        clip = self.reader.clip_of(uploads, _split(times), _split(cameras.replace(',', ';')))
        return clip.frames()


def _split(text: str) -> list[str]:
    return [item.strip() for item in text.split(';') if item.strip()]


def _read_fields(text: str) -> dict[str, Any]:
    """A visitor's text names no file of the server's."""
    check_fields(text)
    fields = as_fields(_FIELD.findall(text))
    return {key: PlainText(v) if isinstance(v, str) else v for key, v in fields.items()}
