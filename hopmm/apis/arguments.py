"""Turns the arguments of `HoPInferencer` into samples."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from hopmm.errors import UserError
from hopmm.media import Footage, VideoSampling
from hopmm.media.decoding import read_clip
from hopmm.media.footage import is_video
from hopmm.readers.choices import as_choices
from hopmm.readers.findings.cells import locate_files
from hopmm.readers.values import as_cameras, as_history, as_text, as_times
from hopmm.structures import Sample


def build_samples(
    images: Any,
    questions: str | Sequence[str],
    video: VideoSampling,
    history: Sequence | None = None,
    fields: Mapping[str, Any] | None = None,
    cameras: Sequence[str] = (),
    times: Sequence[float] = (),
    choices: Sequence | None = None,
) -> list[Sample]:
    """Validates the arguments of `HoPInferencer.__call__`, and builds a sample per question."""
    frames = read_clip(images, video, as_times(times), as_cameras(cameras))
    turns, fields = as_history(history), with_files(fields or {}, images)
    asked = questions if isinstance(questions, list | tuple) else [questions]
    choices = _choices_by_question(choices, len(asked))
    return [
        Sample(
            as_text(question, 'question'),
            frames,
            history=turns,
            fields=fields,
            origin=f'question {number}',
            choices=choices[number - 1],
        )
        for number, question in enumerate(asked, start=1)
    ]


def with_files(fields: Mapping[str, Any], images: Any) -> dict[str, Any]:
    """Resolves the fields that name files of findings.

    A folder or a COCO file is searched by the images' paths, if the images were given as paths.
    """
    given = images.images if isinstance(images, Footage) else images
    given = given if isinstance(given, list | tuple) else [given]
    paths = [os.fspath(each) for each in given if isinstance(each, str | os.PathLike)]
    return locate_files(fields, '', [path for path in paths if not is_video(path)])


def _choices_by_question(choices: Any, count: int) -> list[tuple[str, ...]]:
    if not isinstance(choices, list | tuple) or not any(
        each is None or isinstance(each, list | tuple) for each in choices
    ):
        return [as_choices(choices)] * count
    if len(choices) != count:
        raise UserError(f'{len(choices)} lists of "choices" for {count} question(s)')
    return list(map(as_choices, choices))
