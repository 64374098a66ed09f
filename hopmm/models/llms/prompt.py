"""Converts a sample to token ids. Users' text is never parsed as special tokens."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from string import Formatter
from typing import Any

from hopmm.errors import UserError, first_line, naming
from hopmm.models.llms.templates import Template
from hopmm.readers.choices import standard_form
from hopmm.readers.frame_labels import frame_labels_in
from hopmm.structures import Sample
from hopmm.structures.sample import FRAME, Prompt

_EXAMPLE: dict[str, Any] = {'camera': 'front', 'time': 0.0, 'elapsed': 0.0, 'number': 1}
_COLUMNS = {'camera': 'cameras', 'time': 'times', 'elapsed': 'times'}
Pieces = list[str | int | None]
"""The parts of a prompt: text, a token id, or None to force a token boundary."""


class FrameLabels:
    """Fills a template, such as `'{camera}, {time:.1f} s:'`, for each frame of a sample.

    Its fields are `camera`, `time` in seconds, `elapsed` since the clip's earliest frame, and
    `number`, from 1.
    """

    def __init__(self, template: str) -> None:
        try:
            self.fields = {f for _, f, _, _ in Formatter().parse(template) if f is not None}
            if unknown := sorted(self.fields - _EXAMPLE.keys()):
                raise ValueError(f'{{{unknown[0]}}} is none of {", ".join(_EXAMPLE)}')
            template.format(**_EXAMPLE)
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            raise UserError(f'frame_label {template!r}: {first_line(error)}') from error
        self.template = template

    def __call__(self, sample: Sample) -> list[str]:
        start = min((frame.time for frame in sample.frames if frame.time is not None), default=0)
        labels = []
        for number, frame in enumerate(sample.frames, start=1):
            time = None if frame.time is None else float(frame.time)
            elapsed = None if time is None else time - start
            values = {'camera': frame.camera, 'time': time, 'elapsed': elapsed, 'number': number}
            if missing := sorted(_COLUMNS[name] for name in self.fields if values[name] is None):
                raise UserError(
                    f'{sample.origin}: the model labels each frame as {self.template!r}, and '
                    f'frame {number} has no {missing[0][:-1]}; give "{missing[0]}", one for each'
                )
            labels.append(self.template.format(**values))
        return labels


class TextEncoder:
    """Tokenizes a prompt so that users' text in it never becomes a control token.

    Args:
        tokenizer: A transformers tokenizer.
        controls: The names of control tokens, in addition to the tokenizer's special tokens.
    """

    stop_id: int
    """The token that ends an answer in training."""
    stop_ids: set[int]
    """The tokens that end a generated answer."""
    lists_choices = True
    """Whether a prompt lists its sample's choices. `HoP` sets it."""
    labels: FrameLabels | None = None
    has_default_labels = False
    """Whether frames get `default_labels`, as they do unless `model.frame_label` is set."""

    def __init__(self, tokenizer: Any, controls: Collection[str]) -> None:
        self.tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder.values()
        self._controls = {token.content for token in added if token.special} | set(controls)
        longest_first = sorted(self._controls, key=len, reverse=True)
        self._special = re.compile(f'({"|".join(map(re.escape, longest_first))})')

    def tokenize(self, text: str) -> list[int]:
        return self._join(self._quote(text))

    def encode(self, sample: Sample, with_answer: bool) -> Prompt:
        raise NotImplementedError

    def as_asked(self, sample: Sample) -> Sample:
        """Returns the sample with the question and the answer that its prompt has."""
        return with_choices_listed(sample) if self.lists_choices else sample

    def labels_of(self, sample: Sample) -> list[str]:
        """Returns the text before each frame: the sample's own label, and then the model's."""
        if self.labels is not None:
            return after_own_labels(sample, self.labels(sample))
        if self.has_default_labels:
            return after_own_labels(sample, self.default_labels(sample))
        return after_own_labels(sample, [''] * len(sample.frames))

    def default_labels(self, sample: Sample) -> list[str]:
        return camera_and_time_labels(sample, times=())

    def control_token_in(self, text: str) -> str | None:
        """Returns the first control token whose name occurs in the text, or None."""
        found = self._special.search(text)
        return found[0] if found else None

    def _prompt(
        self, pieces: Pieces, before_answer: str, sample: Sample, with_answer: bool
    ) -> Prompt:
        ids = self._join(pieces)
        if not with_answer:
            return Prompt(ids, [])
        if not sample.references:
            raise UserError(f'{sample.origin}: no answer to learn')
        reply: Pieces = [before_answer, *self._quote(sample.references[0])]
        # Tokenize the answer in context if possible. Alone, SentencePiece would prepend a space.
        whole = self._join(pieces + reply)
        answer_ids = whole[len(ids) :] if whole[: len(ids)] == ids else self._join(reply)
        return Prompt(ids, [*answer_ids, self.stop_id])

    def _quote(self, text: str) -> Pieces:
        """Splits each control token's name in two, so that the tokenizer never sees it whole."""
        pieces: Pieces = []
        for index, part in enumerate(self._special.split(text)):
            pieces += [part[:1], None, part[1:]] if index % 2 else [part]
        return pieces

    def _join(self, pieces: Pieces) -> list[int]:
        """Tokenizes the pieces. Adjacent texts form one string, as in the model's training."""
        ids: list[int] = []
        text, follows_cut = '', False
        for piece in [*pieces, None]:
            if isinstance(piece, str):
                text += piece
                continue
            first, *others = self._split_at_marks(text)
            ids += self._encode_continuation(first) if follows_cut else self._encode(first)
            ids += [token for part in others for token in self._encode_continuation(part)]
            ids += [] if piece is None else [piece]
            text, follows_cut = '', piece is None
        return ids

    def _split_at_marks(self, text: str) -> list[str]:
        return [text]

    def _encode_continuation(self, text: str) -> list[int]:
        """Tokenizes without the space that SentencePiece puts in front of a string."""
        anchor, anchored = self._encode('\n'), self._encode(f'\n{text}')
        return anchored[len(anchor) :] if anchored[: len(anchor)] == anchor else self._encode(text)

    def _encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)


class PromptEncoder(TextEncoder):
    """Builds a sample's prompt from a `Template`, and tokenizes it."""

    def __init__(
        self, tokenizer: Any, template: Template, labels: FrameLabels | None = None
    ) -> None:
        self.template, self.labels = template, labels
        self.stop = template.stop or tokenizer.eos_token
        super().__init__(tokenizer, [self.stop] if self.stop else [])
        stop_ids = self._encode(self.stop or '')
        if len(stop_ids) != 1:
            raise UserError(f'the tokenizer has no stop token {self.stop!r}; set `template`')
        self.stop_id = stop_ids[0]
        added = tokenizer.added_tokens_decoder
        others = {
            number for number, token in added.items() if token.content in template.other_stops
        }
        self.stop_ids = {self.stop_id, tokenizer.eos_token_id, *others} - {None}
        # Legacy SentencePiece tokenizers, such as llava-hf's, put a word-start mark after every
        # special token. It belongs only at the start of a sequence.
        adds_marks = self._encode(f'{self.stop}a')[1:] != self._encode_continuation('a')
        self._adds_mark_after = self._controls - {tokenizer.bos_token} if adds_marks else set()
        self._strips_after = {token.content for token in added.values() if token.rstrip}

    def encode(self, sample: Sample, with_answer: bool) -> Prompt:
        sample, template, bos = self.as_asked(sample), self.template, self.tokenizer.bos_token_id
        pieces: Pieces = [bos] if template.bos and bos is not None else []
        pieces.append(template.start)
        labels = self.labels_of(sample)
        if not labels or labels[0]:  # the turn starts with text
            pieces.append(template.without_frames)
        for label in labels:
            pieces += [*self._quote(label), template.before_frame, FRAME, template.after_frame]
        for question, answer in sample.history:
            pieces += [*self._quote(question), template.ask, template.before_answer]
            pieces += [*self._quote(answer), self.stop, template.next_turn]
        pieces += [*self._quote(sample.question), template.ask]
        return self._prompt(pieces, template.before_answer, sample, with_answer)

    def _split_at_marks(self, text: str) -> list[str]:
        """Splits after each special token to which the tokenizer would add a word-start mark."""
        parts, previous = [''], ''
        for part in self._special.split(text):
            if previous in self._adds_mark_after:
                parts.append(part.lstrip() if previous in self._strips_after else part)
            else:
                parts[-1] += part
            previous = part
        return parts


def after_own_labels(sample: Sample, labels: Sequence[str]) -> list[str]:
    """Puts each frame's label after any that the sample itself gives that frame."""
    with naming(sample.origin):
        own = frame_labels_in(sample.fields, len(sample.frames))
    return [' '.join(filter(None, pair)) for pair in zip(own, labels, strict=True)]


def camera_and_time_labels(sample: Sample, times: Sequence[float]) -> list[str]:
    """Returns a label such as `front, 1.5 s:` for each frame. `times` may be empty."""
    seconds = [f'{time:.1f} s' for time in times] or [''] * len(sample.frames)
    pairs = zip((frame.camera for frame in sample.frames), seconds, strict=True)
    return [f'{", ".join(filter(None, pair))}:' if any(pair) else '' for pair in pairs]


def with_choices_listed(sample: Sample) -> Sample:
    """Returns the sample as the LLM reads it, with its choices moved into its question.

    The list is sorted and in standard form, as is a reference that is one of the choices, so that
    neither their order nor their spelling can change a result. Trained models depend on this
    wording and order, which docs/results.md compares with others.
    """
    if not sample.choices:
        return sample
    listed = sorted(set(map(standard_form, sample.choices)), reverse=True)
    question = '\n'.join(['Possible answers:', *(f'- {each}' for each in listed), sample.question])
    answers = [standard_form(a) if standard_form(a) in listed else a for a in sample.references]
    return replace(sample, question=question, references=answers, choices=())
