"""The fixed text around a conversation, and a tokenizer for it that needs no files."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from hopmm.errors import UserError
from hopmm.models.families import family_of


@dataclass(frozen=True)
class Template:
    """The fixed text of a prompt.

    A prompt is `start`, the frames, a question and `ask`, and an answer ends with `stop`. Each
    earlier turn adds `before_answer`, its answer, `stop` and `next_turn`.
    """

    start: str
    """The text that opens the conversation, including any system prompt."""
    ask: str
    """The text after a question, which opens the assistant's turn."""
    next_turn: str
    """The text between an answer's stop token and the next question."""
    stop: str | None = None
    """The one token that ends an answer. None means the tokenizer's end-of-sequence token."""
    before_answer: str = ' '
    """The text between `ask` and the answer."""
    before_frame: str = ''
    """The text before each frame's tokens."""
    after_frame: str = '\n'
    """The text after each frame's tokens."""
    without_frames: str = ''
    """The text after `start` when text comes first: there are no frames, or they have labels."""
    bos: bool = False
    """Whether the tokenizer's begin-of-sequence token, if it has one, comes first."""
    other_stops: Sequence[str] = ()
    """Tokens that also end a generated answer."""


def _chatml(system: str | None, before_frame: str = '', after_frame: str = '\n') -> Template:
    opening = '' if system is None else f'<|im_start|>system\n{system}<|im_end|>\n'
    return Template(
        start=f'{opening}<|im_start|>user\n',
        before_frame=before_frame,
        after_frame=after_frame,
        ask='<|im_end|>\n<|im_start|>assistant\n',
        before_answer='',
        stop='<|im_end|>',
        other_stops=('<|endoftext|>',),
        next_turn='\n<|im_start|>user\n',
    )


TEMPLATES = {
    'smolvlm': Template(
        start='<|im_start|>User:',
        before_frame='<fake_token_around_image><global-img>',
        after_frame='<fake_token_around_image>',
        without_frames=' ',
        ask='<end_of_utterance>\nAssistant:',
        stop='<end_of_utterance>',
        next_turn='\nUser: ',
    ),
    'vicuna_v1': Template(
        bos=True,
        start='A chat between a curious user and an artificial intelligence assistant. The '
        "assistant gives helpful, detailed, and polite answers to the user's questions. USER: ",
        ask=' ASSISTANT:',
        stop='</s>',
        next_turn='USER: ',
    ),
    'plain': Template(bos=True, start='Question: ', ask='\nAnswer:', next_turn='\nQuestion: '),
    'qwen2': _chatml('You are a helpful assistant.'),
    'qwen2.5': _chatml('You are Qwen, created by Alibaba Cloud. You are a helpful assistant.'),
    'qwen3_vl': _chatml(None, before_frame='<|vision_start|>', after_frame='<|vision_end|>'),
    'xtuner_vicuna': Template(
        bos=True, start='USER: ', ask=' ASSISTANT:', stop='</s>', next_turn='\n<s>USER: '
    ),
}


def choose_template(choice: str | Mapping | None, model_type: str, tokenizer: Any) -> Template:
    """Returns the template that `choice` names or describes.

    The default is the model family's template, else the tokenizer's chat template, else `plain`.
    """
    choice = choice or family_of(model_type).template
    if choice is None:
        return _from_chat_template(tokenizer) if tokenizer.chat_template else TEMPLATES['plain']
    if isinstance(choice, Mapping):
        try:
            return Template(**choice)
        except TypeError as error:
            raise UserError(f'template: {error}') from error
    if choice not in TEMPLATES:
        raise UserError(f'unknown template {choice!r}; the names are {", ".join(TEMPLATES)}')
    return TEMPLATES[choice]


def _from_chat_template(tokenizer: Any) -> Template:
    """Renders a chat template on placeholders, so that users' text never passes through Jinja."""
    mark = '\ue000'
    messages = [{'role': role, 'content': mark} for role in ('user', 'assistant', 'user')]
    text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    pieces = text.split(mark)
    if len(pieces) == 4:
        start, to_answer, to_question, ask = pieces
        stops = [t for t in tokenizer.get_added_vocab() if to_question.lstrip(' ').startswith(t)]
        if stops and to_answer.startswith(ask):
            stop = max(stops, key=len)
            next_turn = to_question.partition(stop)[2]
            return Template(start, ask, next_turn, stop, before_answer=to_answer.removeprefix(ask))
    raise UserError(f"cannot follow {tokenizer.name_or_path}'s chat template; set `template`")


def build_byte_tokenizer() -> Any:
    """Builds a tokenizer that needs no files: a token per byte, plus the templates' own."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    # In the templates' order, so that a new template leaves the existing ids alone.
    texts = [text for t in TEMPLATES.values() for text in astuple(t) if isinstance(text, str)]
    core.add_special_tokens(['<s>', '</s>', *re.findall(r'<[^<>]+>', ''.join(texts))])
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token='<s>', eos_token='</s>')
