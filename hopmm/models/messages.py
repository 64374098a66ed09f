"""A sample as chat messages, with the words of its hints, for a model's plain export."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from PIL import Image

from hopmm.errors import UserError
from hopmm.models.token_source import run_source
from hopmm.models.vlm.clips import ClipProcessor
from hopmm.models.vlm.llm import VLMLanguageModel
from hopmm.structures import Sample, Tokens
from hopmm.structures.batch import BatchLayout


class Messages(list):
    """Chat messages, with the `processor_kwargs` to give `apply_chat_template` beside them."""

    processor_kwargs: dict[str, Any]
    """A video's times, and the resolution of a clip. For a single small image there are none."""


def chat_messages(model: Any, sample: Sample, words: Sequence[str] | None = None) -> Messages:
    """Converts a sample to chat messages for a plain export.

    Args:
        model: The `HoP` that was exported.
        sample: The question, with its frames, choices and earlier turns.
        words: The text of the hints, from `words_by_frame`. By default, that of all.

    Returns:
        Messages that the export's chat template renders as the prompt that hopmm itself builds.
    """
    prompts, has_base = model.llm.prompts, isinstance(model.llm, VLMLanguageModel)
    if words is None:
        words = words_by_frame(model, sample, next(model.parameters()).device)
    labels = prompts.labels_of(sample)
    if has_base:
        labels, words = prompts.texts_beside_media(sample, words)
    if any([*labels, *words]) and not getattr(prompts, 'keeps_order', True):
        raise UserError(f"{sample.origin}: the chat template moves a frame's text away from it")
    asked = prompts.as_asked(sample)
    question, *turns = *chain(*asked.history), asked.question
    for text in (*labels, *words, question, *turns):
        if name := prompts.control_token_in(text):
            raise UserError(
                f'{sample.origin}: a chat template would take {name} in {text!r:.70} for a control '
                'token; leave it out'
            )
    images = (
        _media(prompts.clips, sample)
        if has_base
        else [image_part(Image.fromarray(f.pixels)) for f in sample.frames]
    )
    content: list[dict[str, Any]] = []
    if has_base:
        *before, last = prompts.texts_around_frames(labels, words, question)
        for text, image in zip(before, images, strict=True):
            content += [text_part(text), image] if text else [image]
    else:
        last = question
        for label, image, said in zip(labels, images, words, strict=True):
            content += [text_part(label), image] if label else [image]
            # Even empty words are added, since the template finds them by their position.
            content += [text_part(said)] if model.word_hints else []
    messages = as_messages([*content, text_part(last)], turns)
    messages.processor_kwargs = prompts.clips.processor_arguments(sample) if has_base else {}
    return messages


def words_by_frame(
    model: Any, sample: Sample, device: torch.device, without_hints: Collection[str] = ()
) -> list[str]:
    """Runs the hints in words. The encoder and the LLM run only for a hint that reads them."""
    words = [''] * len(sample.frames)
    names = [name for name in model.word_hints_in_order if name not in without_hints]
    if not (words and names):
        return words

    def stand_in_tokens(texts: Sequence[str]) -> Tokens:
        return Tokens.dense(torch.zeros(len(texts), 1, model.llm.width, device=device))

    encoder, batch = model.encoder, model.as_batch([sample])
    layout, positions = BatchLayout.of(batch, encoder.view), list(encoder.view.rows_of(sample))
    context = model.build_context(batch, layout)
    context = replace(context, device=device, embed_texts=stand_in_tokens)  # the LLM may be absent
    with model.autocast():
        if any('visual' in model.hints[name].reads for name in names):
            visual = run_source(encoder, context, encoder, model.feature_cache)
            context = context.adding(visual=replace(visual, losses={}))
        for name in names:
            said = model.run_hint(name, context, layout)
            if said.details is None:
                raise UserError(f'model.hints.{name} gives embeddings, and a message needs text')
            for row, is_said in enumerate(said.mask.any(dim=1).tolist()):
                words[positions[row]] += said.details[row] if is_said else ''
    return words


def as_messages(first: Sequence[dict[str, Any]], turns: Sequence[str]) -> Messages:
    """Joins the parts of the user's first message, and the texts of the later turns."""
    contents = [first, *([text_part(text)] for text in turns)]
    return Messages(
        {'role': ('user', 'assistant')[number % 2], 'content': parts}
        for number, parts in enumerate(contents)
    )


def text_part(text: str) -> dict[str, Any]:
    return {'type': 'text', 'text': text}


def image_part(picture: Image.Image) -> dict[str, Any]:
    return {'type': 'image', 'image': picture}


def _media(clips: ClipProcessor, sample: Sample) -> list[dict[str, Any]]:
    rows = clips.rows_of(sample).values()
    pictures = [clips.frames.picture(frame, row.fit) for row in rows for frame in row.merged]
    if clips.is_video(sample):
        return [{'type': 'video', 'video': pictures}]
    return list(map(image_part, pictures))
