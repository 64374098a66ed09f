"""The chat messages that a plain export was trained on, and the model card that explains them."""

from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from PIL import Image

from hopmm.errors import UserError
from hopmm.models.feature_cache import columns_read_by
from hopmm.models.hop import HoP
from hopmm.models.llms.prompt import with_choices_listed
from hopmm.models.vlm.clips import ClipProcessor
from hopmm.models.vlm.llm import VLMLanguageModel
from hopmm.models.vlm.marker import Marker, clips_of
from hopmm.structures import Sample

_QUESTION = 'Is there a car ahead?'
_CARD = """\
---
library_name: transformers
pipeline_tag: image-text-to-text
tags: [hopmm]
---

# A vision-language model exported by hopmm

{needs}

```python
from transformers import AutoModelForImageTextToText, AutoProcessor
{messages}

model = AutoModelForImageTextToText.from_pretrained({folder!r})
processor = AutoProcessor.from_pretrained({folder!r})
inputs = processor.apply_chat_template(
    messages, add_generation_prompt=True, tokenize=True, return_dict=True,
    return_tensors='pt'{kwargs})
ids = model.generate(**inputs, max_new_tokens=32)[0, inputs['input_ids'].shape[1]:]
print(processor.decode(ids, skip_special_tokens=True))
```

## Videos

It was trained on {video}, sampled with `{sampling}`.{cameras}
For exactly that input, build a clip's messages with `HoPInferencer.messages`, and give
`apply_chat_template` their `processor_kwargs`.

## Choices

{choices}
"""
_PLAIN_MESSAGES = f"""
content = [dict(type='image', path='frame.jpg'), dict(type='text', text={_QUESTION!r})]
messages = [dict(role='user', content=content)]"""
_CAMERAS = '\nIf a clip had cameras, the prompt named them.'
_LISTED = """\
hopmm lists a question's choices before it, from Z to A. Each is in lower case but for its first
letter, and ends in a full stop. The model answers in the same spelling. `HoPInferencer.messages`
does this for its `choices`.

```text
{question}
```"""


class Messages(list):
    """Chat messages, with the `processor_kwargs` to give `apply_chat_template` beside them."""

    processor_kwargs: dict[str, Any]
    """A video's times, and the resolution of a clip. For a single small image there are none."""


def chat_messages(model: HoP, sample: Sample) -> Messages:
    """Converts a sample to chat messages for a plain export.

    Args:
        model: The model that was exported. It computes the hints in words.
        sample: The question, with its frames, choices and earlier turns.

    Returns:
        Messages that the export's chat template renders as the prompt that hopmm itself builds.
    """
    llm: Any = model.llm
    prompts, words = llm.prompts, _words_by_frame(model, sample)
    has_base = isinstance(llm, VLMLanguageModel)
    labels = prompts.labels_of(sample)
    if has_base:
        labels, words = prompts.texts_beside_media(sample, words)
    if any(labels) and not getattr(prompts, 'keeps_order', True):
        raise UserError(f"{sample.origin}: the chat template moves a frame's label away from it")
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
        else [_image(Image.fromarray(f.pixels)) for f in sample.frames]
    )
    content: list[dict[str, Any]] = []
    if has_base:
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
    messages = Messages(
        {'role': ('user', 'assistant')[number % 2], 'content': parts}
        for number, parts in enumerate(contents)
    )
    messages.processor_kwargs = prompts.clips.processor_arguments(sample) if has_base else {}
    return messages


def write_card(folder: Path, model: Any, out: Path, source: str) -> None:
    """Writes README.md. `source` is the arguments of `HoPInferencer` for the exported model."""
    marker = Marker.of(model)
    texts = [f'the words of `{kind}`' for kind in marker.word_hints]
    texts += [f'the label `{marker.frame_label}`'] if marker.frame_label else []
    needs, messages = 'It needs only transformers.', _PLAIN_MESSAGES
    if texts:
        needs = (
            f'**Each frame needs {" and ".join(texts)}**, as in training. This folder cannot add '
            'that text, so build the messages with the model that it was exported from.'
        )
        call = ', '.join(["'frame.jpg'", repr(_QUESTION), *_further_arguments(model)])
        messages = (
            'from hopmm import HoPInferencer\n\n'
            f'messages = HoPInferencer({source}).messages(\n    {call})'
        )
    choices = "Do not list a question's choices: this model was trained without a list."
    if marker.list_choices:
        asked = with_choices_listed(Sample(_QUESTION, choices=['yes', 'no']))
        choices = _LISTED.format(question=asked.question)
    clips, video = clips_of(model.llm), "a video's frames as separate images"
    if clips and clips.video_input:
        is_video = clips.has_video and not clips.has_template
        video = 'its own video input' if is_video else f'{video}, untiled and with their times'
    card = _CARD.format(
        needs=needs,
        messages=messages,
        kwargs=', processor_kwargs=messages.processor_kwargs' if texts else '',
        folder=str(out),
        choices=choices,
        video=video,
        sampling=model.video,
        cameras=_CAMERAS if marker.frame_label is None else '',
    )
    (folder / 'README.md').write_text(card, encoding='utf-8')


def _media(clips: ClipProcessor, sample: Sample) -> list[dict[str, Any]]:
    rows = clips.rows_of(sample).values()
    pictures = [clips.frames.picture(frame, row.fit) for row in rows for frame in row.merged]
    if clips.is_video(sample):
        return [{'type': 'video', 'video': pictures}]
    return list(map(_image, pictures))


def _image(picture: Image.Image) -> dict[str, Any]:
    return {'type': 'image', 'image': picture}


def _words_by_frame(model: HoP, sample: Sample) -> Sequence[str]:
    words = [''] * len(sample.frames)
    if not words or not model.word_hints:
        return words
    _, hints = model.compute_tokens([sample])
    positions = list(model.encoder.view.rows_of(sample))
    for name in model.word_hints_in_order:
        if (texts := hints[name].details) is None:
            raise UserError(f'model.hints.{name} gives embeddings, and a chat message needs text')
        for row, is_said in enumerate(hints[name].mask.any(dim=1).tolist()):
            words[positions[row]] += texts[row] if is_said else ''
    return words


def _text(text: str) -> dict[str, Any]:
    return {'type': 'text', 'text': text}


def _further_arguments(model: Any) -> list[str]:
    """Examples of the inputs that the hints and the labels read."""
    labels = model.llm.prompts.labels
    in_label = labels.fields if labels else set()
    columns = dict.fromkeys(sorted(columns_read_by(model.hints.values()) or ()), '')
    examples = {
        'fields': columns | model.example_fields,
        'cameras': ['front'] if 'camera' in in_label else None,
        'times': [0.0] if {'time', 'elapsed'} & in_label else None,
    }
    return [f'{name}={value!r}' for name, value in examples.items() if value]
