"""The model card of a plain export, which explains the chat messages that it was trained on."""

from pathlib import Path
from typing import Any

from hopmm.models.feature_cache import columns_read_by
from hopmm.models.llms.prompt import with_choices_listed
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
