"""LLaVA's `conversations`, and the `messages` of ms-swift and LLaMA-Factory."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from hopmm.errors import UserError
from hopmm.media import Footage
from hopmm.readers.record import Record, as_conversation
from hopmm.readers.source import Entries, Source
from hopmm.readers.values import as_label, as_list, as_seconds, as_text, refuse_lookalikes
from hopmm.rows import Row

TURN_KEYS = ('conversations', 'messages')
_PLACEHOLDER = re.compile(r'<(?:image|video)>')

_MEDIA_KEYS = ('image', 'images', 'video', 'videos')
_LABELS = ('clip', 'drive', 'tag')
_OWN_KEYS = {'id', 'system', 'start', 'end', *TURN_KEYS, *_MEDIA_KEYS, *_LABELS}
_ROLES = {'human': 'user', 'gpt': 'assistant'}
_PLACEHOLDER_WITH_BREAK = re.compile(r'<(?:image|video)>\n?')
_OUTER_PLACEHOLDER = re.compile(r'^<(?:image|video)>|<(?:image|video)>$')
_NUSCENES_CAMERA = re.compile(r'/(CAM_(?:FRONT|BACK)(?:_LEFT|_RIGHT)?)/')


def read_conversations(source: Source) -> Entries:
    names = RowNames(source)
    return source.convert(lambda row, position: to_turns(source, row, names.of(row, position)))


class RowNames:
    """Rows' ids, made unique: LLaVA's files use an image's name as the id of all its rows."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.seen: Counter[str] = Counter()

    def of(self, row: Row, position: int) -> str:
        name = as_label(row.cells.get('id'), 'id') or str(position)
        self.seen[name] += 1
        if self.seen[name] == 1:
            return name
        self.source.notes['repeated ids, numbered as ID#2'] += 1
        return f'{name}#{self.seen[name]}'


def to_turns(source: Source, row: Row, name: str) -> Iterator[Record]:
    """A record for each question. With several, their ids are `NAME:1`, `NAME:2` and so on."""
    cells = row.cells
    media = next(filter(None, (as_list(cells.get(key)) for key in ('images', 'image'))), [])
    media = media + next(filter(None, (as_list(cells.get(key)) for key in ('videos', 'video'))), [])
    in_messages: list = []
    exchanges = _exchanges(cells, in_messages)
    # A video may be given as the list of its frames.
    entries = [[source.find(_path_of(x)) for x in as_list(entry)] for entry in media or in_messages]
    marks = [len(_PLACEHOLDER.findall(question)) for question, _ in exchanges]
    if not entries and any(_OUTER_PLACEHOLDER.search(q.strip()) for q, _ in exchanges):
        raise UserError('a question has a placeholder, and the row has no image or video')
    if media and in_messages and len(media) != len(in_messages):
        raise UserError('the messages and the row name different files; name them in one place')
    if sum(marks) > len(entries) > 0:
        source.notes['rows with more placeholders than files, the rest kept as text'] += 1

    start, end = (as_seconds(cells.get(key), key) for key in ('start', 'end'))
    labels: dict[str, Any] = {key: as_label(cells.get(key), key) for key in _LABELS}
    fields = {key: value for key, value in cells.items() if key not in _OWN_KEYS}
    turns, unplaced = [], len(entries)
    for number, (question, answer) in enumerate(exchanges, start=1):
        if unplaced:
            question, placed = _PLACEHOLDER_WITH_BREAK.subn('', question, count=unplaced)
            unplaced -= placed
        # With a placeholder for each file, a turn does not see those that later turns bring.
        shown = entries[: len(entries) - unplaced] if sum(marks) == len(entries) else entries
        files = [file for entry in shown for file in entry]
        turns.append(
            Record(
                id=name if len(exchanges) == 1 else f'{name}:{number}',
                origin=row.origin if len(exchanges) == 1 else f'{row.origin}, turn {number}',
                footage=Footage.of(files, start, end, cameras=_cameras_of(files)),
                question=as_text(question, 'question'),
                references=[] if answer is None else [as_text(answer, 'answer')],
                fields=fields,
                **labels,
            )
        )
    refuse_lookalikes(fields, turns[-1].footage)
    return as_conversation(turns)


def _exchanges(cells: Mapping[str, Any], media: list) -> list[tuple[str, str | None]]:
    """(question, answer) pairs. Files that the messages themselves name are added to `media`."""
    messages = cells.get('conversations') or cells.get('messages')
    if not isinstance(messages, list) or not all(isinstance(m, Mapping) for m in messages):
        raise UserError('"conversations" or "messages" must list the turns')
    roles = [str(message.get('from') or message.get('role')) for message in messages]
    texts = [_text_of(message.get('value', message.get('content')), media) for message in messages]
    system = as_label(cells.get('system'), 'system')
    if roles[:1] == ['system']:
        system, roles, texts = texts[0].strip(), roles[1:], texts[1:]
    for number, role in enumerate(roles):
        due = ('user', 'assistant')[number % 2]
        if _ROLES.get(role, role) != due:
            raise UserError(f"a message from {role!r} stands where the {due}'s is due")
    if not texts:
        raise UserError('the conversation has no question')
    if system:  # templates have no place of their own for it
        texts[0] = f'{system}\n{texts[0]}'
    answers = [text if text.strip() else None for text in texts[1::2]]
    return list(zip(texts[::2], [*answers, None], strict=False))


def _text_of(content: Any, media: list) -> str:
    if not isinstance(content, list):
        return content if isinstance(content, str) else as_label(content, 'content') or ''
    text = ''
    for part in content:
        kind = part.get('type') if isinstance(part, Mapping) else None
        if kind == 'text':
            text += _text_of(part.get('text'), media)
        elif kind in ('image', 'image_url', 'video'):
            text += '<image>'
            if file := part.get(kind) or part.get('path') or part.get('url'):
                media.append(file)
        else:
            raise UserError(f'a message may hold text, image and video parts, not {part!r:.60}')
    return text


def _path_of(file: Any) -> str:
    """Hugging Face's datasets and OpenAI's messages wrap it in a dict."""
    path = file.get('path') or file.get('url') if isinstance(file, Mapping) else file
    return as_text(path, 'image')


def _cameras_of(files: list[str]) -> list[str]:
    cameras = [match[1] for file in files if (match := _NUSCENES_CAMERA.search(file))]
    return cameras if len(cameras) == len(files) else []
