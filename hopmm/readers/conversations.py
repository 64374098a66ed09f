"""LLaVA's `conversations`, and the `messages` of ms-swift, LLaMA-Factory and OpenAI."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from hopmm.errors import UserError
from hopmm.media import Footage
from hopmm.media.footage import is_video
from hopmm.readers.chat_keys import TURN_KEYS, check_marks, check_row
from hopmm.readers.drivelm import CAMERAS, keep_empty_question
from hopmm.readers.frame_labels import with_frame_labels
from hopmm.readers.messages import Attachment, Message, as_attachment, place_files, read_messages
from hopmm.readers.record import Entries, Record, RowFile
from hopmm.readers.rows import Row
from hopmm.readers.stretches import STRETCH_KEYS, Stretch, read_stretch
from hopmm.readers.values import as_label, as_list, as_text, refuse_lookalikes

_MEDIA_KEYS = ('image', 'images', 'video', 'videos')
_LABELS = ('clip', 'drive', 'tag')
_OWN_KEYS = {'id', 'system', 'start', 'end', *TURN_KEYS, *_MEDIA_KEYS, *_LABELS}
_NUSCENES_CAMERA = re.compile(r'/(CAM_(?:FRONT|BACK)(?:_LEFT|_RIGHT)?)/')


def read_conversations(file: RowFile) -> Entries:
    names = RowNames(file)
    return file.convert(lambda row, position: to_turns(file, row, names.of(row, position)))


class RowNames:
    """Makes row ids unique. LLaVA's files use an image's name as the id of all its rows."""

    def __init__(self, file: RowFile) -> None:
        self.notes = file.notes
        self.seen: Counter[str] = Counter()

    def of(self, row: Row, position: int) -> str:
        name = as_label(row.cells.get('id'), 'id') or str(position)
        self.seen[name] += 1
        if self.seen[name] == 1:
            return name
        self.notes['repeated ids, numbered as ID#2'] += 1
        return f'{name}#{self.seen[name]}'


def to_turns(file: RowFile, row: Row, name: str) -> Iterator[Record]:
    """Yields a record for each question, except those whose answer is excluded from the loss.

    With several questions, the ids are `NAME:1`, `NAME:2` and so on.
    """
    cells = row.cells
    check_row(cells)
    messages = _messages_of(cells, file.notes)
    attachments = [
        each._replace(files=list(map(file.find, each.files)))
        for each in _attachments_of(cells, messages)
    ]
    start, end = _stretch_of(cells, attachments, messages)
    placed = place_files(messages, attachments, file.notes)
    if messages[0].role == 'system':  # the templates have no system slot, so it is prepended
        (system, *_), (question, files, names) = placed[:2]
        placed[:2], messages = [(f'{system.strip()}\n{question}', files, names)], messages[1:]
    labels: dict[str, Any] = {key: as_label(cells.get(key), key) for key in _LABELS}
    fields = {key: value for key, value in cells.items() if key not in _OWN_KEYS}
    if not attachments:
        refuse_lookalikes(fields, Footage.of([], start, end))

    history: list[tuple[str, str]] = []
    follows, is_single = None, len(messages) <= 2
    for index in range(0, len(messages), 2):
        number, (question, files, names) = index // 2 + 1, placed[index]
        reply = messages[index + 1] if index + 1 < len(messages) else Message('assistant', '', [])
        cameras = _cameras_of(files)
        turn = Record(
            id=name if is_single else f'{name}:{number}',
            origin=row.origin if is_single else f'{row.origin}, turn {number}',
            footage=Footage.of(files, start, end, cameras=cameras) if files else Footage(),
            question='',
            references=[as_text(reply.text, 'answer')] if reply.text.strip() else [],
            history=history or (),
            follows=follows,
            fields=with_frame_labels(fields, names),
            **labels,
        )
        if is_single and not question.strip() and len(cameras) == len(CAMERAS):
            turn = keep_empty_question(file, turn)
        else:
            turn = turn._replace(question=as_text(question, 'question'))
        history = [*history, (turn.question, turn.references[0] if turn.references else '')]
        follows = turn.id if reply.is_learnt else None
        if reply.is_learnt:
            yield turn
        else:
            file.notes['answers marked as not to be learnt, which are history only'] += 1


def _messages_of(cells: Mapping[str, Any], notes: Counter[str]) -> list[Message]:
    """Returns an optional system message, followed by alternating questions and answers."""
    first, second = map(cells.get, TURN_KEYS)
    messages = read_messages(first or second, notes)
    if first and second and read_messages(second, Counter()) != messages:
        raise UserError('"conversations" and "messages" differ; keep one of them')
    has_system = bool(messages) and messages[0].role == 'system'
    for number, message in enumerate(messages[has_system:]):
        if message.role != (due := ('user', 'assistant')[number % 2]):
            spelt = (first or second or [])[number + has_system]
            role = spelt.get('from') or spelt.get('role')
            raise UserError(f"a message from {role!r} stands where the {due}'s is due")
    if not messages[has_system:]:
        raise UserError('the conversation has no question')
    for key in ('system', 'system_prompt'):
        if has_system and cells.get(key) and cells[key] != messages[0].text:
            notes[f'rows whose "{key}" gives way to their system message'] += 1
        elif not has_system and (system := as_label(cells.get(key), key)):
            check_marks(system)
            return [Message('system', system, []), *messages]
    return messages


def _attachments_of(cells: Mapping[str, Any], messages: list[Message]) -> list[Attachment]:
    in_row = []
    for kind in ('image', 'video'):
        one, many = as_list(cells.get(kind)), as_list(cells.get(f'{kind}s'))
        if one and many and one != many:
            raise UserError(f'"{kind}" and "{kind}s" name different files; keep one of them')
        in_row += [as_attachment(kind, entry) for entry in many or one]
    for attachment in in_row:
        if not attachment.files:
            raise UserError(f'an entry of "{attachment.kind}s" names no file')
    parts = [part for message in messages for part in message.media_parts]
    in_parts = [part for part in parts if part.files]
    if in_row and in_parts and _file_names(in_row) != _file_names(in_parts):
        raise UserError('the messages and the row name different files; name them in one place')
    if not in_row and 0 < len(in_parts) < len(parts):
        raise UserError('an image or video part names no file')
    return in_row or in_parts


def _file_names(attachments: list[Attachment]) -> list[str]:
    return sorted(re.split(r'[/\\]', file)[-1] for each in attachments for file in each.files)


def _stretch_of(
    cells: Mapping[str, Any], attachments: list[Attachment], messages: list[Message]
) -> Stretch:
    parts = [part for message in messages for part in message.media_parts]
    options = [each.options for each in (*attachments, *parts) if each.options]
    if any(is_video(path) for attachment in attachments for path in attachment.files):
        return read_stretch(cells, *options)
    # With images, other time columns may only record where the frames were taken from.
    own = [{key: each.get(key) for key in STRETCH_KEYS} for each in options]
    return read_stretch({key: cells.get(key) for key in ('start', 'end')}, *own)


def _cameras_of(files: list[str]) -> list[str]:
    cameras = [match[1] for file in files if (match := _NUSCENES_CAMERA.search(file))]
    return cameras if len(cameras) == len(files) else []
