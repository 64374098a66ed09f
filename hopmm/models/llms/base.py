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
from hopmm.models.llms.prompt import TextEncoder
from hopmm.structures import Listener, Prediction, PreparedBatch, Sample, Tokens
from hopmm.structures.sample import Prompt
from hopmm.structures.tokens import on_host


class DecodingState:
    """The state that `LLM.prefill` returns and `LLM.step` updates.

    Each LLM adds what it needs, such as a KV cache.

    Args:
        prompt_lengths: The number of tokens in each sample's prompt, with its frames.
    """

    def __init__(self, prompt_lengths: Sequence[int]) -> None:
        self.prompt_lengths = prompt_lengths


class LLM(nn.Module):
    """The base class of language models, which are registered in `LLMS`.

    An LLM builds the prompt, splices the frames' tokens into it, computes position ids and
    generates the answer. To generate, a subclass implements `prefill`, `step`, `detokenize` and
    `is_stop_token`, or else overrides `generate`. To answer multiple-choice questions, it
    implements `forward`, or else `score_choices`.

    In the shapes, B is the number of samples, T a sequence's length, D the hidden size and V the
    vocabulary's size.

    Examples:
        Prefill a prompt, and then run one decoding step:

        >>> import torch
        >>> from hopmm import HoPInferencer
        >>> from hopmm.structures import Sample
        >>> model = HoPInferencer('work_dirs/hop').model
        >>> samples = [Sample('What does a red light mean?')]
        >>> with torch.no_grad(), model.autocast():
        ...     visual = model.embed_frames(samples)
        ...     logits, state = model.llm.prefill(samples, visual, max_new_tokens=4)
        ...     logits = model.llm.step(state, logits.argmax(-1))
        >>> len(logits)
        1
    """

    width: int
    """The hidden size, D."""
    max_length: int | None
    """The longest sequence that the model takes, in tokens, or None if there is no limit."""

    def tokenize(self, text: str) -> list[int]:
        """Tokenizes a user's text.

        Args:
            text: Any text. A special token's name in it is tokenized as plain characters.

        Returns:
            The token ids.
        """
        raise NotImplementedError

    def detokenize(self, ids: Sequence[int]) -> str:
        """Converts a generated answer to the text that the user sees.

        Args:
            ids: The answer's token ids so far.

        Returns:
            The text, without special tokens.
        """
        raise NotImplementedError

    def decode_token(self, token: int) -> str:
        """Converts one token to text, to report its log-probability.

        Args:
            token: The token's id.

        Returns:
            The token as it reads in the middle of a text.
        """
        return self.detokenize([token])

    def is_stop_token(self, token: int) -> bool:
        """Tells whether a token ends an answer.

        Args:
            token: The id of a generated token.

        Returns:
            True if generation stops at this token.
        """
        raise NotImplementedError

    def decode_prompt(self, ids: Sequence[int]) -> str:
        """Decodes a prompt to text, for inspection. For an answer, see `detokenize`.

        Args:
            ids: Token ids, which may include `FRAME`.

        Returns:
            The text with its special tokens, and with `<frame>` for each `FRAME`.
        """
        raise NotImplementedError

    def embed_texts(self, texts: Sequence[str]) -> Tokens:
        """Looks up the input embeddings of some texts.

        Args:
            texts: B texts.

        Returns:
            The padded `(B, T, D)` embeddings and their mask.
        """
        raise NotImplementedError

    def embed_questions(self, batch: PreparedBatch) -> Tokens:
        """Embeds each sample's question, as `embed_texts` does.

        Args:
            batch: B samples.

        Returns:
            The padded `(B, T, D)` embeddings and their mask.
        """
        return self.embed_texts([sample.question for sample in batch])

    def encode(self, sample: Sample, with_answer: bool) -> Prompt:
        """Builds and tokenizes a sample's prompt.

        Args:
            sample: The question, with its frames and earlier turns. To list its choices in a
                prompt of your own, pass it through `llms.prompt.with_choices_listed`.
            with_answer: Whether to tokenize the first reference too, as the answer to learn.

        Returns:
            The prompt, with one `FRAME` placeholder for each frame.
        """
        raise NotImplementedError

    def add_words(self, visual: Tokens, words: Sequence[Tokens]) -> Tokens:
        """Appends the hints in words to each frame's tokens.

        Args:
            visual: The frames' tokens, one row for each frame.
            words: The tokens of each hint in words, with the same rows.

        Returns:
            Each frame's tokens, followed by its words.
        """
        return Tokens.join([visual, *words])

    def full_prompts(
        self, samples: Sequence[Sample], visual: Tokens, with_answer: bool
    ) -> list[Prompt]:
        """Builds each sample's prompt, and expands its frame placeholders.

        Args:
            samples: The batch.
            visual: The frames' tokens, one row for each frame of the samples, in order.
            with_answer: Whether to tokenize the answers too.

        Returns:
            The prompts, with one `FRAME` for each unmasked token of `visual`.
        """
        lengths, prompts = iter(on_host(visual.mask).sum(dim=1).tolist()), []
        for index, sample in enumerate(samples):
            prompt = samples.token_ids[index].prompt if isinstance(samples, PreparedBatch) else None
            if prompt is None or bool(prompt.answer) != with_answer:
                prompt = self.encode(sample, with_answer)
            prompts.append(prompt.with_frames(list(islice(lengths, len(sample.frames)))))
        return prompts

    def forward(self, samples: Sequence[Sample], visual: Tokens) -> tuple[Tensor, Tensor]:
        """Runs the prompts and their reference answers, with teacher forcing.

        Args:
            samples: The batch. Each sample's first reference is its answer.
            visual: The frames' tokens, one row for each frame of the samples, in order.

        Returns:
            The `(N, V)` logits that predict the batch's N answer tokens, in the samples' order.
            The `(N,)` ids of those tokens.
        """
        raise NotImplementedError

    def prefill(
        self, samples: Sequence[Sample], visual: Tokens, max_new_tokens: int
    ) -> tuple[Tensor, DecodingState]:
        """Runs the prompts, which is the first pass of generation.

        Args:
            samples: The batch.
            visual: The frames' tokens, one row for each frame of the samples, in order.
            max_new_tokens: The number of steps that the state must have room for.

        Returns:
            The `(B, V)` logits of each answer's first token.
            The state to pass to `step`.
        """
        raise NotImplementedError

    def step(self, state: Any, tokens: Tensor, keep: Sequence[int] | None = None) -> Tensor:
        """Runs one decoding step, which adds a token to each unfinished answer.

        Args:
            state: The state from `prefill`. It is updated in place.
            tokens: The `(B,)` chosen tokens, one for each sample that continues.
            keep: The rows of the previous logits that continue, or None for all. The other
                samples leave the batch for good.

        Returns:
            The `(B, V)` logits of the next tokens.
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
        """Generates an answer for each sample: greedily, unless the sample has `sampling`.

        Args:
            samples: The batch.
            visual: The frames' tokens, one row for each frame of the samples, in order.
            max_new_tokens: The length limit of each answer, in tokens.
            listener: Called after each token with the sample's index and its `Progress`. It
                returns False to stop that answer.

        Returns:
            One prediction for each sample.
        """
        logits, state = self.prefill(samples, visual, max_new_tokens)
        answers = [
            PartialAnswer(self, sample, state.prompt_lengths[row], max_new_tokens, listener, row)
            for row, sample in enumerate(samples)
        ]
        # Look `step` up on the class, since a plugin may have a counter of the same name.
        return decode(logits, partial(type(self).step, self, state), answers)

    @torch.no_grad()
    def score_choices(self, samples: Sequence[Sample], visual: Tokens) -> list[list[float]]:
        """Scores each choice by its likelihood as the answer.

        By default, this calls `forward` on every sample's first choice, then on the second, and
        so on.

        Args:
            samples: Samples that have `choices`.
            visual: The frames' tokens, one row for each frame of the samples, in order.

        Returns:
            For each sample, the log-likelihood of each choice, including its stop token.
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
        """Compiles `step`, or warns that this LLM's step cannot be compiled.

        Args:
            options: Arguments of `torch.compile`.
        """
        message = (
            f'compile: this {type(self).__name__} has no fixed-shape step, and decodes eagerly'
        )
        warnings.warn(message, HopmmWarning, stacklevel=2)

    @property
    def prompt_encoder(self) -> TextEncoder | None:
        """An object that does `encode` and `tokenize` without the weights, or None.

        Dataloader workers use it to tokenize batches in advance.
        """
        return None

    def embed(self, samples: Sequence[Sample], visual: Tokens) -> dict[str, Any]:
        """Builds the language model's inputs for the prompts, without running it.

        Args:
            samples: The batch.
            visual: The frames' tokens, one row for each frame of the samples, in order.

        Returns:
            The keyword arguments of the prefill pass, such as `inputs_embeds` and `attention_mask`.
        """
        raise NotImplementedError

    def export(self, folder: Path) -> dict[str, Any]:
        """Saves the LLM for `hopmm export`.

        Args:
            folder: The folder to write.

        Returns:
            The config keys, other than `pretrained`, that rebuild this LLM from the folder.
        """
        raise UserError(f'{type(self).__name__} cannot be exported until it has an `export` method')

    @property
    def layers(self) -> nn.ModuleList:
        """The transformer's blocks, which are sharded and recomputed one by one."""
        lists = (module for module in self.modules() if isinstance(module, nn.ModuleList))
        return next(lists, nn.ModuleList())

    def prepare(self) -> None:
        """Makes the changes that need loaded weights, such as quantizing or adding a LoRA.

        It is called after loading, and may be called again later.
        """

    def cast_weights(self, dtype: torch.dtype) -> None:
        """Casts the parameters. Buffers, such as RoPE's frequencies, stay in fp32.

        It is called before the pretrained weights are loaded.

        Args:
            dtype: The parameters' new dtype.
        """
        for weight in self.parameters():
            weight.data = weight.data.to(dtype)

    def check_length(self, sample: Sample, prompt: Prompt, new_tokens: int) -> None:
        """Refuses a sample whose sequence would be longer than `max_length`.

        Args:
            sample: The sample, which the error names.
            prompt: Its prompt, with the frame placeholders expanded.
            new_tokens: The number of tokens that may be generated after the prompt.

        Raises:
            UserError: If the sequence is too long.
        """
        length = len(prompt.ids) + len(prompt.answer) + new_tokens
        if self.max_length is not None and length > self.max_length:
            answer = f' and max_new_tokens={new_tokens}' if new_tokens else ''
            raise UserError(
                f'{sample.origin}: {length} tokens with its {len(sample.frames)} frame(s){answer}, '
                f'and the LLM takes {self.max_length}; use fewer frames or less text'
            )
