"""hopmm's `Template` as a chat template in Jinja."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from hopmm.models.llms.prompt import PromptEncoder


def as_chat_template(
    prompts: PromptEncoder, processor: Any, has_words: bool, own_marks: tuple[str, str]
) -> str:
    """Converts the prompt's `Template` to a Jinja chat template.

    Args:
        prompts: The LLM's prompt encoder.
        processor: The export's processor. Its tokenizer must add neither a BOS token nor a
            leading space.
        has_words: Whether the model has hints in words.
        own_marks: The text that the processor itself puts before and after an image's tokens.
    """
    template, bos = prompts.template, prompts.tokenizer.bos_token or ''

    def space_after(prefix: str) -> str:
        """Returns the space, if any, that hopmm's tokenizer inserts between `prefix` and a word."""
        ids = prompts.tokenizer.encode(f'{prefix}a', add_special_tokens=False)
        return ' ' * processor.tokenizer.decode(ids).endswith(' a')

    values = asdict(template) | dict(
        bos=bos if template.bos else '',
        before_frame=template.before_frame.removesuffix(own_marks[0]),
        after_frame=template.after_frame.removeprefix(own_marks[1]),
        next_turn=template.next_turn.replace(bos, bos + space_after(bos))
        if bos
        else template.next_turn,
        stop=prompts.stop,
        image=processor.image_token,
        word_start=space_after(''),
        has_words=has_words,
    )
    del values['other_stops']
    lines = (
        f'{{%- set {k} = {json.dumps(v, ensure_ascii=False)} -%}}\n' for k, v in values.items()
    )
    return ''.join(lines) + Path(__file__).with_name('chat_template.jinja').read_text('utf-8')
