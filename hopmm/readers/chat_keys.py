"""Checks the keys of ms-swift, LLaMA-Factory and OpenAI rows that would be unsafe to ignore."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from hopmm.errors import UserError
from hopmm.readers.labels import FALSE, IS_TICK
from hopmm.readers.rows import column_name
from hopmm.readers.values import as_list, as_mapping, is_blank

TURN_KEYS = ('conversations', 'messages')
WEIGHT_KEYS = ('loss', 'weight', 'loss_weight', 'loss_scale', 'train')

_PREFERENCE = 'hopmm does no preference tuning; put the preferred answer into "messages"'
_REFUSED = {
    **dict.fromkeys(('tools', 'functions'), 'hopmm calls no tools'),
    **dict.fromkeys(('audio', 'audios', 'ref_audios', 'audio_codes'), 'hopmm takes no audio'),
    **dict.fromkeys(('chosen', 'chosen_messages', 'preferred_output'), _PREFERENCE),
    **dict.fromkeys(
        ('positive_messages', 'negative_messages', 'target_probs'), 'hopmm learns answers only'
    ),
}
_REFUSED_IN_MESSAGE = {
    **dict.fromkeys(('tool_calls', 'function_call', 'tool_call_id'), 'hopmm calls no tools'),
    **dict.fromkeys(('audio', 'audios'), 'hopmm takes no audio'),
    **dict.fromkeys(
        ('reasoning', 'reasoning_content', 'thinking', 'refusal'), 'put its text into "content"'
    ),
    **dict.fromkeys(
        ('image', 'images', 'image_url', 'video', 'videos', 'video_url'),
        'give the files in the row, or as parts of "content"',
    ),
}
_VERDICTS = ('label', 'kto_tag', 'kto_label', *WEIGHT_KEYS)
_AGAINST = re.compile(r'(0|-1)([.,]0+)?')
_MARKED_BAD = (
    'marks the answer as one not to learn; leave the row out, or rename the key if it means '
    'something else'
)
_BAD_IN_EXTRA_INFO = re.compile(r'(?i)kto_\w+["\']\s*:[^:]*?\b(false|0)\b')
_OTHER_QUESTION_KEYS = ('instruction', 'query', 'prompt', 'problem', 'conversation')
_GROUNDING = re.compile(r'<ref-object>|<bbox>(?![^<]*</bbox>)')
_UNREAD_MARK = re.compile(
    r'<(?:audio|\|(?i:audio)\w*\||start-image|cot-process)>|<(img|image|video)>[^<\n]+</\1>'
)


def check_row(cells: Mapping[str, Any]) -> None:
    """Refuses a conversation's row that uses an unsupported feature, such as tools or audio."""
    cells = _by_column_name(cells)
    for key in filter(cells.__contains__, _REFUSED):
        # A boolean or a number under such a name is taken to be the user's own column.
        if is_given(cells[key]) and not isinstance(cells[key], int | float):
            raise UserError(f'"{key}" is not read; {_REFUSED[key]}')
    if is_given(history := cells.get('history')) and str(history).startswith('['):
        raise UserError('"history" is not read; put the earlier turns into the conversation')
    check_verdicts(cells)
    if is_given(as_mapping(cells.get('chat_template_kwargs')).get('response_prefix')):
        raise UserError('"response_prefix" in "chat_template_kwargs" is not read')


def check_table_row(
    fields: Mapping[str, Any], question: Any, answer: Any, notes: Counter[str]
) -> None:
    """Makes similar checks on a table's row, as ms-swift also reads `question` and `answer`."""
    fields = _by_column_name(fields)
    for key in ('chosen_messages', 'preferred_output', *_OTHER_QUESTION_KEYS):
        if question is None and key in fields:
            remedy = _REFUSED.get(key, 'use "question" and "answer", or "messages"')
            raise UserError(f'"question" is missing, and "{key}" is not read; {remedy}')
    if 'label' in fields and is_false(fields['label']):
        notes['rows whose "label" is 0, and whose answers count like any other'] += 1
    for key in filter(fields.__contains__, TURN_KEYS):
        turns = [turn for turn in as_list(fields[key]) if isinstance(turn, Mapping)]
        if any(is_false(turn.get(weight)) for turn in turns for weight in WEIGHT_KEYS):
            raise UserError(
                f'"{key}" marks an answer as one not to learn, and is not read beside "question"; '
                'set the format to "messages", or remove one of the two'
            )
    for key in filter(fields.__contains__, ('system', 'videos', *TURN_KEYS)):
        if is_given(fields[key]):
            notes[f'rows with "{key}", which is a field and not in the prompt'] += 1
    if 'objects' in fields and is_given(fields['objects']):
        _refuse_grounding(f'{question} {answer}')
    for kind in ('audio', 'video'):
        for key in (kind, f'{kind}s'):
            if key in fields and is_given(fields[key]) and f'<{kind}>' in str(question):
                raise UserError(f'"{key}" is not read, and the question has <{kind}>')


def check_verdicts(cells: Mapping[str, Any], in_table: bool = False) -> None:
    """Refuses a row or a message with a key that says not to learn its answer."""
    cells = _by_column_name(cells)
    for key in filter(cells.__contains__, _VERDICTS):
        word = str(cells[key]).strip('[] \t').lower()
        if key == 'train':  # which has no other use, so only a clear yes passes
            is_bad = is_given(cells[key]) and not IS_TICK.get(word.removesuffix('.0'))
        elif key == 'label':  # a table's may be a class, such as 0 or "no"
            is_bad = word in FALSE or (
                bool(_AGAINST.fullmatch(word)) and not (in_table and word[0] == '0')
            )
        else:
            is_bad = bool(re.fullmatch(r'0([.,]0+)?|-[\d.,]+', word)) or IS_TICK.get(word) is False
        if is_bad:
            raise UserError(f'"{key}" {_MARKED_BAD}')
    if _BAD_IN_EXTRA_INFO.search(str(cells.get('extra_info'))):
        raise UserError(f'"extra_info" {_MARKED_BAD}')
    _check_weights(cells, ('loss_weight', 'loss_scale'))


def check_message(message: Mapping[str, Any]) -> None:
    """Checks the keys of a message other than its role, content and weight."""
    check_verdicts(message)
    for key in filter(_REFUSED_IN_MESSAGE.__contains__, message):
        if is_given(message[key]):
            raise UserError(f'"{key}" in a message is not read; {_REFUSED_IN_MESSAGE[key]}')


def check_marks(text: str) -> None:
    """Refuses tags for content that hopmm does not read, such as `<audio>` or `<ref-object>`."""
    if '<' in text:
        _refuse_grounding(text)
        if mark := _UNREAD_MARK.search(text):
            raise UserError(
                f'{mark[0]:.60} is not read; hopmm takes the files under "images" and "videos"'
            )


def is_learnt(message: Mapping[str, Any]) -> bool:
    """Whether an answer counts in the loss. Weights other than 0 and 1 are refused."""
    _check_weights(message, WEIGHT_KEYS)
    return not any(is_false(message.get(key)) for key in WEIGHT_KEYS)


def is_false(value: Any) -> bool:
    return isinstance(value, str | int | float) and (
        str(value).strip().lower() in ('false', '0', '0.0')
    )


def is_given(value: Any) -> bool:
    """Whether a value is not empty.

    Parquet fills in every key that any row has, and LLaMA-Factory writes "[]" for no tools.
    """
    if isinstance(value, Mapping):
        return any(map(is_given, value.values()))
    return not is_blank(value) and value not in ([], '[]')


def _by_column_name(cells: Mapping[str, Any]) -> dict[str, Any]:
    return {**{column_name(str(key)): value for key, value in cells.items()}, **cells}


def _check_weights(cells: Mapping[str, Any], keys: tuple[str, ...]) -> None:
    for key in keys:
        value = cells.get(key)
        if not (is_blank(value) or is_false(value) or str(value).lower() in ('true', '1', '1.0')):
            raise UserError(f'"{key}" is {value!r:.40}; an answer is learnt (1) or not (0)')


def _refuse_grounding(text: str) -> None:
    if mark := _GROUNDING.search(text):
        raise UserError(
            f'{mark[0]} stands for an entry of "objects", which is not read; write the names and '
            'boxes into the text'
        )
