"""Matches a conversation's `<image>` and `<video>` placeholders with its files."""

import re
from collections import Counter
from collections.abc import Sequence

from hopmm.errors import UserError
from hopmm.readers.frame_labels import split_off_labels
from hopmm.readers.messages import Attachment, Message

_PLACEHOLDER = re.compile(r'<(image|video)>\n?')
# Inside a sentence, a placeholder may be only a mention, as in "What is <image>?".
_STANDING_APART = re.compile(r'(?m)^\s*<(?:image|video)>|<(?:image|video)>\s*$')
_OF_OTHER_MODELS = re.compile(
    r'(?i)<\|?(?:(?:image|img|video)[ _-]?(?:\d+|pad|placeholder|here|context)|vision_start)\|?>'
    r'|<\|(?:image|video)\|>|<start_of_image>|<img\b[^<>]*>|(?-i:<(?:Image|IMAGE|Video|VIDEO)>|\[IMG\])'
)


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
