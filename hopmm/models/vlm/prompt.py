"""Converts a sample to token ids through a base's own chat template."""

import inspect
import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, count
from typing import Any

import numpy as np
import torch
from jinja2 import TemplateError

from hopmm.errors import UserError, first_line
from hopmm.models.llms.prompt import FrameLabels, Pieces, TextEncoder, camera_and_time_labels
from hopmm.models.vlm.base import Base
from hopmm.models.vlm.frames import TOKEN_TYPES
from hopmm.structures import Frame, Sample
from hopmm.structures.sample import FRAME, Prompt

_PRIVATE_USE = 0xF0000
_MARK = chr(_PRIVATE_USE)
_IMAGE, _VIDEO = {'type': 'image'}, {'type': 'video'}
_Part = str | dict[str, str]


class ChatPromptEncoder(TextEncoder):
    """Builds prompts with a base's chat template. See `VLMLanguageModel` for the arguments."""

    def __init__(
        self, base: Base, chat_template: str | None, thinking: bool, labels: FrameLabels | None
    ) -> None:
        processor, tokenizer = base.processor, base.processor.tokenizer
        template = chat_template or processor.chat_template or tokenizer.chat_template
        self.chat_template: Any = (
            template.get('default') if isinstance(template, dict) else template
        )
        if not self.chat_template:
            raise UserError(f'{base.name} has no chat template; give one as `chat_template`')
        if not isinstance(self.chat_template, str) or not isinstance(thinking, bool):
            raise UserError('`chat_template` must be Jinja text, and `thinking` True or False')
        self.name, self.clips, self.thinking = base.name, base.clips, thinking
        self.marker, self.image_id = processor.image_token, base.config.image_token_id
        self.image_token = tokenizer.convert_ids_to_tokens(self.image_id)
        vocabulary = tokenizer.get_added_vocab()
        self.reasoning = base.reasoning_tokens
        self.reasoning_ids = [vocabulary[token] for token in self.reasoning]
        # Not all that a template takes for markup is a special token: Qwen's <think> is not.
        tags = [token for token in vocabulary if token[1:] and token[0] in '<[']
        markup = [tag for tag in tags if tag.startswith('<|') or tag in self.chat_template]
        controls = {self.marker, self.image_token, *self.reasoning, *markup}
        if self.clips.has_video:
            controls.add(processor.video_token)
        super().__init__(tokenizer, controls)

        self.before_answer, stop = self._around_an_answer()
        self.stop_id = tokenizer.convert_tokens_to_ids(stop)
        self.stop_ids = {self.stop_id, tokenizer.eos_token_id, *base.end_tokens} - {None}
        asking = self._render([_turn('user', '?')], thinking)
        self._opens_reasoning = close_reasoning(asking, self.reasoning) != asking
        order = self._render([_turn('user', _MARK, _IMAGE)], thinking=False)
        if order.count(self.marker) != 1:
            raise UserError(
                f"{base.name}'s chat template does not write {self.marker} for an image"
            )
        self.keeps_order = order.index(_MARK) < order.index(self.marker)
        self._video_part: _Part = _VIDEO
        if self.clips.has_video and not self._writes(_VIDEO, processor.video_token):
            self._video_part = processor.video_token  # as SmolVLM2's processor makes up for it
        if not base.is_known:
            with torch.device('cpu'):  # also while a model is built on the meta device
                self._check_against_processor(base)
        self.labels = labels  # Set after the check, since the processor's prompt has no labels.

    def encode(self, sample: Sample, with_answer: bool, words: Sequence[str] = ()) -> Prompt:
        """Builds and tokenizes a sample's prompt. `words` has the text that follows each frame."""
        if with_answer and sample.references and not sample.choices:
            self._refuse_reasoning(sample.references[0], sample.origin)
        sample = self.as_asked(sample)
        rows, is_video = list(self.clips.rows_of(sample).values()), self.clips.is_video(sample)
        labels, words = self.texts_beside_media(sample, words)
        question, *turns = *chain(*sample.history), sample.question
        # To keep users' text from becoming control tokens, put an unused character into each such
        # name before rendering, and force a token boundary there afterwards.
        mark = _absent_character([*labels, *words, question, *turns])

        def escape(text: str) -> str:
            return ''.join(mark if piece is None else str(piece) for piece in self._quote(text))

        last = question if self.keeps_order else ''
        around = list(map(escape, self.texts_around_frames(labels, words, last)))
        if self.keeps_order:
            in_message, beside_media = around, [''] * len(around)
        else:  # the template would move all the texts behind all the frames
            in_message, beside_media = [*[''] * len(labels), escape(question)], around
        messages = [_turn('user', *_between(in_message, self._video_part if is_video else _IMAGE))]
        messages += [_turn(('assistant', 'user')[n % 2], escape(t)) for n, t in enumerate(turns)]
        text = self._render(messages, self.thinking and not with_answer)
        if is_video:
            (text,), _ = self.clips.processor.get_text_with_replacements([text], [], [self.marker])
        text, *suffixes = text.split(self.marker)
        if len(suffixes) != len(labels):
            raise UserError(f"{sample.origin}: {self.name}'s chat template leaves frames out")
        # Each frame has a placeholder, and all but the last of merged frames stay empty.
        media = [r.layout.before + self.image_token * len(r.merged) + r.layout.after for r in rows]
        spans = [span for row in rows for span in (*[[]] * (len(row.merged) - 1), row.layout.span)]
        following = zip(
            [''.join(media)] if is_video else media, beside_media[1:], suffixes, strict=True
        )
        text += beside_media[0] + ''.join(chain(*following))

        has_bos = self.tokenizer.bos_token and text.startswith(self.tokenizer.bos_token)
        pieces: Pieces = [*([] if has_bos else self.tokenizer.encode(''))]
        pieces += _between(text.split(mark), None)
        prompt = self._prompt(pieces, self.before_answer, sample, with_answer)
        ids = [FRAME if token == self.image_id else token for token in prompt.ids]
        return replace(prompt, ids=ids, spans=spans)

    def as_asked(self, sample: Sample) -> Sample:
        """Also lists the default labels in the first turn, if none fits before its frame."""
        sample = super().as_asked(sample)
        is_listed = self.has_default_labels and not self.keeps_order
        if not is_listed or not any(labels := self._cameras_and_times(sample)):
            return sample
        labels = labels[:1] if self.clips.is_video(sample) else labels
        line = f'Shown: {"; ".join(label.removesuffix(":") for label in labels)}.\n'
        if not sample.history:
            return replace(sample, question=line + sample.question)
        (question, answer), *later = sample.history
        return replace(sample, history=[(line + question, answer), *later])

    def default_labels(self, sample: Sample) -> list[str]:
        return self._cameras_and_times(sample) if self.keeps_order else [''] * len(sample.frames)

    def _cameras_and_times(self, sample: Sample) -> list[str]:
        """Names the cameras, and the times of frames that the base does not read as a video."""
        times = [] if self.clips.is_video(sample) else self.clips.times_of(sample)
        return camera_and_time_labels(sample, times)

    def texts_beside_media(
        self, sample: Sample, words: Sequence[str]
    ) -> tuple[Sequence[str], Sequence[str]]:
        """Returns the label and the words of each image, or of the one video.

        No text fits inside a video, so its frames' words follow it, each line with its time.
        """
        labels = self.labels_of(sample)
        if not self.clips.is_video(sample):
            return labels, words
        times, said = self.clips.times_of(sample), [text.strip() for text in words]
        rows = self.clips.rows_of(sample) if said else ()
        return labels[:1], ['\n'.join(f'At {times[n]:.1f} s: {said[n]}' for n in rows if said[n])]

    @staticmethod
    def texts_around_frames(
        labels: Sequence[str], words: Sequence[str], question: str
    ) -> list[str]:
        """Returns the texts before, between and after the frames.

        For two frames: label 1, [frame], words 1 + label 2, [frame], words 2 + the question.
        """
        lines = [f'{text.strip()}\n'.lstrip() for text in words] or [''] * len(labels)
        return [a + b for a, b in zip(['', *lines], [*labels, question], strict=True)]

    @property
    def plain_template(self) -> str:
        """The chat template for a plain export, with `thinking` built in as its default."""
        template, question = self.chat_template, [_turn('user', '?')]
        if 'enable_thinking' in template:
            switch = f'enable_thinking | default({self.thinking})'
            template = f'{{%- set enable_thinking = {switch} -%}}{template}'
        opened = self.tokenizer.apply_chat_template(
            question, chat_template=template, tokenize=False, add_generation_prompt=True
        )
        if closing := self._render(question, self.thinking).removeprefix(opened):
            template += f'{{{{- {json.dumps(closing)} if add_generation_prompt }}}}'
        return template

    def without_reasoning(self, ids: Sequence[int]) -> list[int]:
        """Returns an answer's tokens without its reasoning, which may be unfinished."""
        kept, is_reasoning = list[int](), self._opens_reasoning
        for token in ids:
            if token in self.reasoning_ids:
                if token == self.reasoning_ids[1] and not is_reasoning:
                    kept.clear()  # it has reasoned without an opening token
                is_reasoning = token == self.reasoning_ids[0]
            elif not is_reasoning:
                kept.append(token)
        return kept

    def _refuse_reasoning(self, answer: str, origin: str) -> None:
        """An answer follows a closed reasoning, so its own would be learnt as spelt-out text."""
        if self.reasoning and (answer.startswith(self.reasoning[0]) or self.reasoning[1] in answer):
            raise UserError(
                f'{origin}: the answer has reasoning, in {" and ".join(self.reasoning)}, and hopmm '
                'learns answers only; remove the reasoning, or only those two marks'
            )

    def _check_against_processor(self, base: Base) -> None:
        """Checks that processing the frames one by one gives the ids of the whole prompt."""
        for number in (1, 2):
            frames = [Frame(np.zeros((360, 640, 3), np.uint8))] * number
            ids = self.encode(Sample('Go?', frames), False).with_frames([0] * number).ids
            text = self._render([_turn('user', *[_IMAGE] * number, 'Go?')], self.thinking)
            own, is_image = base.process(text, frames), [int(token == FRAME) for token in ids]
            taken = inspect.signature(base.model_class.forward).parameters
            expected = {name: is_image for name in TOKEN_TYPES if name in own and name in taken}
            expected['input_ids'] = [self.image_id if token == FRAME else token for token in ids]
            for name, values in expected.items():
                if own[name][0].tolist() != values:
                    raise UserError(
                        f'{self.name} cannot be a base: for a prompt with {number} frame(s), its '
                        f'processor gives other {name} than follow from each frame on its own'
                    )

    def _writes(self, part: _Part, token: str) -> bool:
        with suppress(UserError):  # a template may raise for a part that it does not know
            return self._render([_turn('user', part, '?')], thinking=False).count(token) == 1
        return False

    def _render(self, messages: list[dict], thinking: bool, asks: bool = True) -> str:
        try:
            text = self.tokenizer.apply_chat_template(
                messages,
                chat_template=self.chat_template,
                tokenize=False,
                add_generation_prompt=asks,
                enable_thinking=thinking,
            )
        except (TemplateError, TypeError) as error:
            raise UserError(f"{self.name}'s chat template fails: {first_line(error)}") from error
        return text if thinking else close_reasoning(text, self.reasoning)

    def _around_an_answer(self) -> tuple[str, str]:
        """The text between a prompt and its answer, and the token that ends the answer."""
        question = _turn('user', '?')
        prompt = self._render([question], thinking=False)
        whole = self._render([question, _turn('assistant', _MARK)], thinking=False, asks=False)
        before, _, after = whole.partition(_MARK)
        if not (stop := self.control_token_in(after) or self.tokenizer.eos_token):
            raise UserError(f"{self.name}'s chat template ends an answer with no token")
        return before[len(prompt) :] if before.startswith(prompt) else '', stop


def close_reasoning(prompt: str, reasoning_tokens: Sequence[str]) -> str:
    """Closes an open reasoning block, which some templates write despite `enable_thinking`."""
    is_open = reasoning_tokens and prompt.rstrip().endswith(reasoning_tokens[0])
    return f'{prompt}\n{reasoning_tokens[1]}\n\n' if is_open else prompt


def _turn(role: str, *parts: _Part) -> dict[str, Any]:
    content = [
        {'type': 'text', 'text': part} if isinstance(part, str) else part
        for part in parts
        if part != '' or len(parts) == 1
    ]
    return {'role': role, 'content': content}


def _between(texts: Sequence[str], separator: Any) -> list[Any]:
    return [each for text in texts for each in (text, separator)][:-1]


def _absent_character(texts: Sequence[str]) -> str:
    used = set().union(*texts)
    return next(mark for mark in map(chr, count(_PRIVATE_USE)) if mark not in used)
