"""Converts a sample to chat messages that include its frame labels and hints in words."""

from itertools import chain
from typing import Any

from PIL import Image

from hopmm.errors import UserError
from hopmm.models.hop import HoP
from hopmm.models.vlm import VLMLanguageModel
from hopmm.structures import Sample


def chat_messages(model: HoP, sample: Sample) -> list[dict[str, Any]]:
    """Converts a sample to chat messages for a plain export.

    Args:
        model: The model that was exported. It computes the hints in words.
        sample: The question, with its frames, choices and earlier turns.

    Returns:
        Messages that the export's chat template renders as the prompt that hopmm itself builds.
    """
    llm: Any = model.llm
    prompts, words = llm.prompts, _words_by_frame(model, sample)
    labels = prompts.labels_of(sample)
    if any(labels) and not getattr(prompts, 'keeps_order', True):
        raise UserError(f"{sample.origin}: the chat template moves a frame's label away from it")
    question, *turns = *chain(*sample.history), prompts.as_asked(sample).question
    for text in (*labels, *words, question, *turns):
        if name := prompts.control_token_in(text):
            raise UserError(
                f'{sample.origin}: a chat template would take {name} in {text!r:.70} for a control '
                'token; leave it out'
            )
    images = [{'type': 'image', 'image': Image.fromarray(each.pixels)} for each in sample.frames]
    content: list[dict[str, Any]] = []
    if isinstance(llm, VLMLanguageModel):
        *before, last = prompts.texts_around_frames(labels, words, question)
        for text, image in zip(before, images, strict=True):
            content += [_text(text), image] if text else [image]
    else:
        last = question
        for label, image, said in zip(labels, images, words, strict=True):
            content += [_text(label), image] if label else [image]
            # Even empty words are added, since the template finds them by their position.
            content += [_text(said)] if model.word_hints else []
    contents = [[*content, _text(last)], *([_text(text)] for text in turns)]
    return [
        {'role': ('user', 'assistant')[number % 2], 'content': parts}
        for number, parts in enumerate(contents)
    ]


def _words_by_frame(model: HoP, sample: Sample) -> list[str]:
    words = [''] * len(sample.frames)
    if not words or not model.word_hints:
        return words
    _, hints = model.compute_tokens([sample])
    for name in model.word_hints_in_order:
        if (texts := hints[name].details) is None:
            raise UserError(f'model.hints.{name} gives embeddings, and a chat message needs text')
        for row, is_said in enumerate(hints[name].mask.any(dim=1).tolist()):
            words[row] += texts[row] if is_said else ''
    return words


def _text(text: str) -> dict[str, Any]:
    return {'type': 'text', 'text': text}
