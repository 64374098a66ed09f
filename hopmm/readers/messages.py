"""Parses the messages of each chat format, and matches their placeholders with the row's files."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from hopmm.errors import UserError
from hopmm.readers import chat_keys
from hopmm.readers.frame_labels import split_off_labels, texts_around_media
from hopmm.readers.stretches import STRETCH_KEYS, read_stretch
from hopmm.readers.values import as_label, as_list, as_text

_ROLES = {'human': 'user', 'gpt': 'assistant', 'bot': 'assistant', 'developer': 'system'}
_MESSAGE_KEYS = {'role', 'from', 'content', 'value', 'name', *chat_keys.WEIGHT_KEYS}
_TEXT_TYPES = ('text', 'input_text', 'output_text')
_MEDIA_TYPES = {'image': 'image', 'image_url': 'image', 'input_image': 'image'}
_MEDIA_TYPES |= {'video': 'video', 'video_url': 'video'}
_FILE_KEYS = ('image', 'image_url', 'video', 'video_url', 'value', 'path', 'url')
_PART_KEYS = {'type', 'text', 'index', *_FILE_KEYS, *STRETCH_KEYS, 'duration'}
_PART_KEYS |= {'detail', *chat_keys.WEIGHT_KEYS}
_PLACEHOLDER = re.compile(r'<(image|video)>\n?')
# Inside a sentence, a placeholder may be only a mention, as in "What is <image>?".
_STANDING_APART = re.compile(r'(?m)^\s*<(?:image|video)>|<(?:image|video)>\s*$')
_OF_OTHER_MODELS = re.compile(
    r'(?i)<\|?(?:(?:image|img|video)[ _-]?(?:\d+|pad|placeholder|here|context)|vision_start)\|?>'
    r'|<\|(?:image|video)\|>|<start_of_image>|<img\b[^<>]*>|(?-i:<(?:Image|IMAGE|Video|VIDEO)>|\[IMG\])'
)


class Attachment(NamedTuple):
    """The image or video that one placeholder stands for."""

    kind: str
    """`image` or `video`."""
    files: list[str]
    """One path, or the paths of a video's frames."""
    options: dict[str, Any]
    """The keys beside its path, such as `video_start`."""


class Message(NamedTuple):
    role: str
    text: str
    """The text, with a placeholder such as `<image>` for each image or video part."""
    media_parts: list[Attachment]
    """The image and video parts. A part without files refers to a file that the row lists."""
    is_learnt: bool = True


def read_messages(messages: Any, notes: Counter[str]) -> list[Message]:
    if not isinstance(messages, list) or not all(isinstance(m, Mapping) for m in messages):
        raise UserError('"conversations" or "messages" must list the turns')
    return [_read_message(message, notes) for message in messages]


def as_attachment(kind: str, entry: Any) -> Attachment:
    """Builds an attachment from a path, a list of frames, or a dict that holds either."""
    options: dict[str, Any] = {}
    while isinstance(entry, Mapping):
        options |= {k: v for k, v in entry.items() if k not in _FILE_KEYS and v is not None}
        entry = next(filter(None, map(entry.get, _FILE_KEYS)), None)
    if isinstance(entry, list):
        frames = [as_attachment('image', frame).files or [''] for frame in entry]
        entry = [file for files in frames for file in files]
    return Attachment(kind, [as_text(file, kind) for file in as_list(entry)], options)


def place_files(
    messages: Sequence[Message], attachments: Sequence[Attachment], notes: Counter[str]
) -> list[tuple[str, list[str], list[str]]]:
    """Each message's text without its placeholders, and the files up to it, with their labels.

    As in ms-swift, files that outnumber their placeholders come first, in the first message.
    """
    kinds = {attachment.kind for attachment in attachments}

    def queue_of(kind: str) -> str:
        return kind if len(kinds) > 1 else 'any'  # LLaVA marks a video with <image>

    marks = Counter(
        queue_of(kind)
        for message in messages
        if message.role != 'assistant'
        for kind in _PLACEHOLDER.findall(message.text)
    )
    queues: dict[str, list[list[str]]] = {}
    for attachment in attachments:
        queues.setdefault(queue_of(attachment.kind), []).append(attachment.files)
    shown: list[str] = []
    for name, queue in queues.items():
        if len(queue) < marks[name] == sum(map(len, queue)):  # a placeholder for each frame
            queue[:] = [[file] for files in queue for file in files]
        while len(queue) > marks[name]:
            shown += queue.pop(0)

    placed, labels = [], [''] * len(shown)
    for message in messages:
        texts, taken, start = [], [], 0
        for mark in _PLACEHOLDER.finditer(message.text) if message.role != 'assistant' else ():
            if files_left := queues.get(queue_of(mark[1])):
                texts.append(message.text[start : mark.start()])
                taken.append(files_left.pop(0))
                start = mark.end()
        names, text = split_off_labels([*texts, message.text[start:]])
        for name, files in zip(names, taken, strict=True):
            shown += files
            labels += [name, *[''] * (len(files) - 1)]
        if '<' in text or '[' in text:
            _check_leftovers(message, text, bool(attachments), notes)
        placed.append((text, list(shown), list(labels)))
    return placed


def _read_message(message: Mapping[str, Any], notes: Counter[str]) -> Message:
    role = str(message.get('from') or message.get('role')).strip().lower()
    role = _ROLES.get(role, role)
    if others := {k: v for k, v in message.items() if k not in _MESSAGE_KEYS}:
        chat_keys.check_message(others)
        if any(read_stretch({k: v for k, v in others.items() if k in STRETCH_KEYS})):
            raise UserError('a message has a start or an end; give them in the row or the part')
        _note_unread(others, 'messages', notes)
    content = message.get('content') if message.get('value') is None else message['value']
    parts: list[str | None] = []
    media_parts = []
    for part in content if isinstance(content, list) else [{'type': 'text', 'text': content}]:
        kind = part.get('type') if isinstance(part, Mapping) else None
        if kind in _TEXT_TYPES:
            words = part.get('value') if part.get('text') is None else part['text']
            if words is None and chat_keys.is_given(part.get('content')):
                raise UserError('"content" in a part is not read; put its words under "text"')
            parts.append(words if isinstance(words, str) else as_label(words, 'content') or '')
        elif isinstance(kind, str) and kind in _MEDIA_TYPES:
            parts.append(None)
            media_parts.append(as_attachment(_MEDIA_TYPES[kind], part))
        else:
            raise UserError(f'a message may hold text, image and video parts, not {part!r:.60}')
        if part.keys() - {'type', 'text'}:
            _check_part(part, role, notes)
    text, *rest = texts_around_media(parts)
    text += ''.join(f'<{m.kind}>\n{after}' for m, after in zip(media_parts, rest, strict=True))
    chat_keys.check_marks(text)
    return Message(role, text, media_parts, role != 'assistant' or chat_keys.is_learnt(message))


def _check_part(part: Mapping[str, Any], role: str, notes: Counter[str]) -> None:
    if role == 'assistant' and not chat_keys.is_learnt(part):
        key = next(key for key in chat_keys.WEIGHT_KEYS if chat_keys.is_false(part.get(key)))
        raise UserError(f'"{key}" on a part is not read; an answer is learnt whole or not at all')
    _note_unread({k: v for k, v in part.items() if k not in _PART_KEYS}, 'parts', notes)


def _note_unread(cells: Mapping[str, Any], holders: str, notes: Counter[str]) -> None:
    for key, value in cells.items():
        if chat_keys.is_given(value):
            notes[f'{holders} with "{key}", which is not read'] += 1


def _check_leftovers(message: Message, text: str, has_files: bool, notes: Counter[str]) -> None:
    if not has_files and (mark := _OF_OTHER_MODELS.search(text)):
        raise UserError(
            f'a message has the placeholder {mark[0]}, and the row has no image or video'
        )
    if not (mark := _PLACEHOLDER.search(text)):
        return
    if not message.media_parts and not _STANDING_APART.search(text):
        notes['messages with <image> or <video> inside a sentence and no file, kept as text'] += 1
    elif message.role == 'assistant':
        raise UserError(f'an answer has the placeholder <{mark[1]}>; answers are text only')
    else:
        raise UserError(
            f'a question has the placeholder <{mark[1]}>, and the row has no image or video for it'
        )
