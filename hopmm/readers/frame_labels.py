"""Keeps the text between a message's images with those images, in files and in requests alike."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from hopmm.errors import UserError
from hopmm.readers.rows import column_name
from hopmm.readers.values import as_items, as_label, spelt_list

FRAME_LABELS = 'frame_labels'

_WORD = re.compile(r'\w')
_UP_TO_LAST_SENTENCE = re.compile(r'(?s).*(?:[.?!]\s|[\n\u3002\uff01\uff1f])')


def texts_around_media(parts: Iterable[str | None]) -> list[str]:
    """Joins text parts with line breaks, and splits them at each None, an image or a video."""
    texts, latest = [''], None
    for part in parts:
        if part is None:
            texts.append('')
        elif part:
            if latest is not None:
                texts[latest] += '\n'
            texts[-1] += part
            latest = len(texts) - 1
    return texts


def split_off_labels(texts: Sequence[str]) -> tuple[list[str], str]:
    """Turns the texts around a message's media into a label for each, and the question.

    There are labels only if words stand between two of the media, as in `A: <image> B: <image>`.
    """
    *labels, question = map(str.strip, texts)
    if not any(map(_WORD.search, labels[1:])):
        return [''] * len(labels), ''.join(texts)
    if not question and (opening := _UP_TO_LAST_SENTENCE.match(labels[0])):
        question, labels[0] = opening[0], labels[0][opening.end() :].strip()
    return labels, question if _WORD.search(question) else ''.join(texts)


def with_frame_labels(fields: Mapping[str, Any], labels: Sequence[str]) -> Mapping[str, Any]:
    if not any(labels):
        return fields
    if fields.get(FRAME_LABELS):
        raise UserError(f'text between the images labels them, as does "{FRAME_LABELS}"; keep one')
    return {**fields, FRAME_LABELS: list(labels)}


def frame_labels_in(fields: Mapping[str, Any], frames: int) -> list[str]:
    """Returns the label that a row gives each of its frames, which may be empty."""
    cell = next((v for k, v in fields.items() if column_name(str(k)) == FRAME_LABELS), None)
    labels = [as_label(label, FRAME_LABELS) or '' for label in as_items(spelt_list(cell) or cell)]
    if any(labels) and len(labels) != frames:
        raise UserError(f'{len(labels)} "{FRAME_LABELS}" for {frames} frame(s); list one for each')
    return labels if any(labels) else [''] * frames
