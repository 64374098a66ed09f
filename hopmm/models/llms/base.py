import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from hopmm.errors import HopmmWarning, UserError
from hopmm.models.llms.choices import answered_with, log_likelihoods
from hopmm.models.llms.generation import PartialAnswer, decode
from hopmm.models.llms.prompt import Prompt, TextEncoder
from hopmm.moved import RENAMED_LLM_METHODS, alias_renamed_methods
from hopmm.structures import Listener, Prediction, PreparedBatch, Sample, Tokens
from hopmm.structures.transfer import on_host


class DecodingState:
    """What `LLM.prefill` leaves for `LLM.step`. Each LLM adds what it needs, such as a KV cache."""

    def __init__(self, prompt_lengths: Sequence[int]) -> None:
        self.prompt_lengths = prompt_lengths


class LLM(nn.Module):
    """Owns the prompt, the splicing of frames into it, positions and decoding. In `LLMS`.

    `visual` has one row for each frame of the samples, in order. To answer, write `prefill`,
    `step`, `detokenize` and `is_stop_token`; or else `generate`. Choices need `forward`, or
    else `score_choices`.
    """

    width: int
    max_length: int | None
    """The longest sequence that the model takes, in tokens, or None if there is no limit."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        alias_renamed_methods(cls, LLM, RENAMED_LLM_METHODS)

    def tokenize(self, text: str) -> list[int]:
        """A user's text, in which a special token's name is just text."""
        raise NotImplementedError

    def detokenize(self, ids: Sequence[int]) -> str:
        """An answer's text."""
        raise NotImplementedError

    def spell_token(self, token: int) -> str:
        """As it reads within a text, for log-probabilities."""
        return self.detokenize([token])

    def is_stop_token(self, token: int) -> bool:
        raise NotImplementedError

    def decode(self, ids: Sequence[int]) -> str:
        """A prompt's ids as text, with its special tokens, and `<frame>` for each frame."""
        raise NotImplementedError

    spell = decode
    """The former name of `decode`. Either name can be called or overridden."""

    def embed_texts(self, texts: Sequence[str]) -> Tokens:
        raise NotImplementedError

    def embed_questions(self, batch: PreparedBatch) -> Tokens:
        """`embed_texts` of each sample's question."""
        return self.embed_texts([sample.question for sample in batch])

    def encode(self, sample: Sample, with_answer: bool) -> Prompt:
        raise NotImplementedError

    def add_words(self, visual: Tokens, words: Sequence[Tokens]) -> Tokens:
        """Puts what each hint in words says behind the frames' tokens."""
        return Tokens.join([visual, *words])

    def full_prompts(
        self, samples: Sequence[Sample], visual: Tokens, with_answer: bool
    ) -> list[Prompt]:
        """Each sample's prompt, with a slot for each real token of its frames."""
        lengths, prompts = iter(on_host(visual.mask).sum(dim=1).tolist()), []
        for index, sample in enumerate(samples):
            prompt = samples.token_ids[index].prompt if isinstance(samples, PreparedBatch) else None
            if prompt is None or bool(prompt.answer) != with_answer:
                prompt = self.encode(sample, with_answer)
            prompts.append(prompt.with_frames(list(islice(lengths, len(sample.frames)))))
        return prompts

    def forward(self, samples: Sequence[Sample], visual: Tokens) -> tuple[Tensor, Tensor]:
        """The logits that predict the answers' tokens, end to end, and those tokens."""
        raise NotImplementedError

    def prefill(
        self, samples: Sequence[Sample], visual: Tokens, max_new_tokens: int
    ) -> tuple[Tensor, DecodingState]:
        """Reads the prompts.

        Returns:
            The (B, V) logits of each answer's first token, and the state for `step`, which has
            room for `max_new_tokens` steps.
        """
        raise NotImplementedError

    def step(self, state: Any, tokens: Tensor, keep: Sequence[int] | None = None) -> Tensor:
        """Adds one token to each answer, and updates `state` in place.

        Args:
            tokens: (B,) One for each sample that goes on.
            keep: Which rows of the last logits go on, if not all. The others leave for good.

        Returns:
            The (B, V) logits of the tokens that follow.
        """
        raise NotImplementedError

    @torch.no_grad()
    def generate(
        self,
        samples: Sequence[Sample],
        visual: Tokens,
        max_new_tokens: int,
        listener: Listener | None = None,
    ) -> list[Prediction]:
        """Greedy answers, bar those of samples that have `sampling`."""
        logits, state = self.prefill(samples, visual, max_new_tokens)
        answers = [
            PartialAnswer(self, sample, state.prompt_lengths[row], max_new_tokens, listener, row)
            for row, sample in enumerate(samples)
        ]
        # From the class, since a plugin may count its training steps in an attribute `step`.
        return decode(logits, partial(type(self).step, self, state), answers)

    @torch.no_grad()
    def score_choices(self, samples: Sequence[Sample], visual: Tokens) -> list[list[float]]:
        """For each sample, the log-likelihood of each of its choices with the token that ends it.

        This one calls `forward` for the samples' first choices, then for their second, and so on.
        """
        if type(self).forward is LLM.forward:
            raise UserError(f'{type(self).__name__} takes no choices until it has `score_choices`')
        passes = []
        for rank in range(max(len(sample.choices) for sample in samples)):
            answered = [answered_with(s, s.choices[rank % len(s.choices)]) for s in samples]
            answers = [self.encode(sample, True).answer for sample in answered]
            passes.append(log_likelihoods(self(answered, visual)[0], answers))
        return [[each[n] for each in passes[: len(s.choices)]] for n, s in enumerate(samples)]

    def compile_step(self, options: Mapping[str, Any]) -> None:
        """Compiles `step`, with these arguments of `torch.compile`, or warns that it cannot."""
        message = (
            f'compile: this {type(self).__name__} has no fixed-shape step, and decodes eagerly'
        )
        warnings.warn(message, HopmmWarning, stacklevel=2)

    @property
    def prompt_encoder(self) -> TextEncoder | None:
        """For loader workers: what does `encode` and `tokenize` without the model, if anything."""
        return None

    def embed(self, samples: Sequence[Sample], visual: Tokens) -> dict[str, Any]:
        """The arguments of the language model's first pass over the prompts."""
        raise NotImplementedError

    def export(self, folder: Path) -> dict[str, Any]:
        """Writes the folder, and returns the settings that build this LLM beside `pretrained`."""
        raise UserError(f'{type(self).__name__} cannot be exported until it has an `export` method')

    @property
    def layers(self) -> nn.ModuleList:
        """The transformer's blocks, which are sharded and recomputed one by one."""
        lists = (module for module in self.modules() if isinstance(module, nn.ModuleList))
        return next(lists, nn.ModuleList())

    def prepare(self) -> None:
        """Called once the weights are loaded, for changes that need them; perhaps again later."""

    def cast_weights(self, dtype: torch.dtype) -> None:
        """Before the weights are loaded. Buffers, such as RoPE's frequencies, stay in fp32."""
        for weight in self.parameters():
            weight.data = weight.data.to(dtype)

    hold_in = cast_weights
    """The former name of `cast_weights`. Either name can be called or overridden."""

    def check_length(self, sample: Sample, prompt: Prompt, new_tokens: int) -> None:
        length = len(prompt.ids) + len(prompt.answer) + new_tokens
        if self.max_length is not None and length > self.max_length:
            answer = f' and max_new_tokens={new_tokens}' if new_tokens else ''
            raise UserError(
                f'{sample.origin}: {length} tokens with its {len(sample.frames)} frame(s){answer}, '
                f'and the LLM takes {self.max_length}; use fewer frames or less text'
            )
