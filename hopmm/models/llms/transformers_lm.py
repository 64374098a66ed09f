"""The code shared by all LLMs that wrap a transformers model."""

import inspect
from collections.abc import Mapping, Sequence
from itertools import groupby, islice
from typing import Any

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from hopmm.errors import UserError, first_line
from hopmm.models.families import family_of
from hopmm.models.llms.base import LLM
from hopmm.models.llms.choices import answered_with, log_likelihoods
from hopmm.models.llms.kv_cache import CacheState, CompiledStep, FixedRows, OwnRows, SharedRows
from hopmm.models.llms.memory_saving import (
    add_lora,
    lora_config,
    quantize_nf4,
    recompute_activations,
)
from hopmm.models.llms.packing import PADDING, find_packs, pad_rows, split_off_prefixes
from hopmm.models.llms.passes import Passes
from hopmm.models.llms.prompt import FrameLabels, TextEncoder
from hopmm.structures import PreparedBatch, Sample, Tokens
from hopmm.structures.sample import FRAME, Prompt
from hopmm.structures.tokens import mirrored, to_device
from hopmm.utils.compat.transformers_versions import can_decode_statically, kv_cache_name


class TransformersLM(LLM):
    """The base class of LLMs that wrap a transformers model.

    A subclass implements `build_lm`, and sets `tokenizer` and `prompts`.

    Args:
        freeze: Whether to freeze the whole LLM.
        freeze_embeddings: Whether to freeze the input embeddings and the output layer.
        max_length: The longest sequence, in tokens. The default is the model's
            `max_position_embeddings`.
        lora: Arguments of peft's `LoraConfig`. The LLM's own weights are then frozen.
        quantize: `nf4` stores the layers' frozen weights in 4 bits, which with `lora` is QLoRA.
            `int4` marks the output of `hopmm quantize`.
        recompute: Whether to use activation checkpointing, which runs each layer again in the
            backward pass to save memory.
        attention: transformers' attention implementation: `sdpa`, `flash_attention_2` or `eager`.
        frame_label: The template of the text before each frame. Injected from `model.frame_label`.
    """

    tokenizer: Any
    prompts: TextEncoder

    def __init__(
        self,
        freeze: bool = False,
        freeze_embeddings: bool = False,
        max_length: int | None = None,
        lora: Mapping | None = None,
        quantize: str | None = None,
        recompute: bool = False,
        attention: str | None = None,
        frame_label: str | None = None,
    ) -> None:
        super().__init__()
        self.freeze = freeze or lora is not None or quantize == 'int4'
        if quantize not in (None, 'int4') and (quantize != 'nf4' or not self.freeze):
            raise UserError(f"quantize is {quantize!r}; it takes 'nf4', beside `lora` or `freeze`")
        self.freeze_embeddings, self.quantize = freeze_embeddings, quantize
        try:
            self.lm = lm = self.build_lm({'attn_implementation': attention} if attention else {})
        except (ImportError, ValueError) as error:  # such as for a missing attention kernel
            remedy = '; run: pip install flash-attn' if 'flash' in str(attention) else ''
            raise UserError(f'{first_line(error)}{remedy}') from error
        self.lora = None if lora is None else lora_config(lora)
        self.labels = None if frame_label is None else FrameLabels(frame_label)
        self.recompute, self._is_prepared, model_class = recompute, False, type(lm.model)
        self.width = lm.model.get_input_embeddings().embedding_dim
        self.max_length = max_length or getattr(self._text_config, 'max_position_embeddings', None)
        self._cache_name = kv_cache_name(model_class, self._text_config)
        self._takes_positions = 'position_ids' in inspect.signature(model_class.forward).parameters
        self.compiled_step: CompiledStep | None = None

    def build_lm(self, options: Mapping[str, Any]) -> Any:
        """Builds the `Backbone`, and calls `mark_trainable` on its model.

        Args:
            options: Further arguments of `from_pretrained`.
        """
        raise NotImplementedError

    def mark_trainable(self, model: Any) -> None:
        """Applies `freeze` and `freeze_embeddings` to a transformers model."""
        model.requires_grad_(not self.freeze)
        if self.freeze_embeddings:
            model.get_input_embeddings().requires_grad_(False)
            model.get_output_embeddings().requires_grad_(False)

    @property
    def _text_config(self) -> Any:
        return self.lm.model.config.get_text_config()

    @property
    def packs_questions(self) -> bool:
        """Whether the questions about one clip share a sequence. See `Family.packs`."""
        config = self._text_config
        return (
            family_of(config.model_type).packs
            and config._attn_implementation in ('sdpa', 'eager')
            and not getattr(config, 'use_sliding_window', False)
        )

    @property
    def copies_prefix(self) -> bool:
        """Whether unpacked questions copy their prefix's KV cache. See `Family.copies_prefix`."""
        return False

    @property
    def _shares_prefill(self) -> bool:
        return self.packs_questions or self.copies_prefix

    def prepare(self) -> None:
        if self._is_prepared:
            return
        self._is_prepared = True
        if self.quantize == 'nf4' and self.lm.model.device.type != 'meta':
            quantize_nf4(self.lm.model, self.layers)
        if self.lora is not None:
            add_lora(self.lm.model, self.lora)
        if self.recompute:
            recompute_activations(self.layers)

    def compute_position_ids(
        self, mask: Tensor, is_frame: Tensor, visual: Tokens
    ) -> tuple[Tensor, dict]:
        """Computes the position ids of a padded batch. Override it for a scheme such as M-RoPE.

        `on_host` gives the values of either mask without synchronising with the device.
        `VLMLanguageModel` does not call this method, since its base has its own position ids.

        Args:
            mask: `(B, T)`, True for real tokens.
            is_frame: `(B, T)`, True where the unmasked tokens of `visual` go.
            visual: The tokens of the frames in these B sequences, one row for each frame.

        Returns:
            The `(..., B, T)` position ids.
            Any further keyword arguments for the LM's pass over this batch.
        """
        return (mask.cumsum(1) - 1).clamp(min=0), {}

    def tokenize(self, text: str) -> list[int]:
        return self.prompts.tokenize(text)

    def detokenize(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=True).strip()

    def decode_token(self, token: int) -> str:
        # Decode it after another token, since SentencePiece drops a text's leading space.
        decode, first = self.tokenizer.decode, self.prompts.stop_id
        return decode([first, token]).removeprefix(decode([first]))

    def is_stop_token(self, token: int) -> bool:
        return token in self.prompts.stop_ids

    @property
    def prompt_encoder(self) -> TextEncoder | None:
        return self.prompts if self._inherits('encode') and self._inherits('tokenize') else None

    @property
    def lm_passes(self) -> Passes:
        needs_no_mask = self.packs_questions and self._inherits('compute_position_ids')
        return Passes(
            self.lm,
            self.compute_position_ids,
            self._cache_name,
            self._takes_positions,
            needs_no_mask,
        )

    def decode_prompt(self, ids: Sequence[int]) -> str:
        runs = ((is_frame, list(run)) for is_frame, run in groupby(ids, lambda i: i == FRAME))
        return ''.join(
            '<frame>' * len(r) if frame else self.tokenizer.decode(r) for frame, r in runs
        )

    def encode(self, sample: Sample, with_answer: bool) -> Prompt:
        return self.prompts.encode(sample, with_answer)

    def embed_texts(self, texts: Sequence[str]) -> Tokens:
        return self._embed_ids([self.tokenize(text) for text in texts])

    def embed_questions(self, batch: PreparedBatch) -> Tokens:
        rows = [ids.question for ids in batch.token_ids if ids.question is not None]
        is_prepared = len(rows) == len(batch) and self._inherits('embed_texts')
        return self._embed_ids(rows) if is_prepared else super().embed_questions(batch)

    def forward(self, samples: Sequence[Sample], visual: Tokens) -> tuple[Tensor, Tensor]:
        prompts = self._prompts(samples, visual, new_tokens=0)
        targets = to_device([token for p in prompts for token in p.answer], self.lm.model.device)
        rows = [prompt.ids for prompt in prompts]
        if self.packs_questions and (packs := find_packs(samples, rows, visual)):
            return self.lm_passes.learn_packs(packs, prompts, visual), targets
        return self.lm_passes.learn_rows(prompts, visual), targets

    @torch.no_grad()
    def prefill(
        self, samples: Sequence[Sample], visual: Tokens, max_new_tokens: int
    ) -> tuple[Tensor, CacheState]:
        rows = [prompt.ids for prompt in self._prompts(samples, visual, max_new_tokens)]
        packs = find_packs(samples, rows, visual) if self._shares_prefill else None
        if not packs:
            prefilled = self.lm_passes.prefill_rows(rows, visual)
        elif self.packs_questions:
            prefilled = self.lm_passes.prefill_packs(packs, visual)
        else:
            prefilled = self.lm_passes.prefill_copies(packs, visual)
        # FSDP's hooks on each layer would cause graph breaks.
        if self.compiled_step and not any(isinstance(each, FSDPModule) for each in self.layers):
            return prefilled.logits, self.compiled_step.start(prefilled, max_new_tokens)
        state_class = SharedRows if packs and self.packs_questions else OwnRows
        return prefilled.logits, state_class(prefilled, max_new_tokens)

    @torch.no_grad()
    def step(self, state: Any, tokens: Tensor, keep: Sequence[int] | None = None) -> Tensor:
        if keep is not None:
            state.keep(keep)
        if self.compiled_step and isinstance(state, FixedRows):
            return self.compiled_step(self.lm_passes, state, tokens)
        logits, state.cache = self.lm_passes.decode(state.cache, *state.advance(tokens))
        return state.by_sample(logits)

    @torch.no_grad()
    def score_choices(self, samples: Sequence[Sample], visual: Tokens) -> list[list[float]]:
        """Scores the choices, and runs each clip's prefix only once where the LM allows that."""
        if not (self._shares_prefill and self._inherits('forward')):
            return super().score_choices(samples, visual)
        answered = [[answered_with(s, choice) for choice in s.choices] for s in samples]
        prompts = self.full_prompts([first for first, *_ in answered], visual, with_answer=True)
        packs = split_off_prefixes(samples, [prompt.ids for prompt in prompts], visual)
        if not packs:
            return super().score_choices(samples, visual)
        answers = [[self.encode(each, True).answer for each in own] for own in answered]
        for sample, prompt, own in zip(samples, prompts, answers, strict=True):
            self.check_length(sample, Prompt(prompt.ids, max(own, key=len)), 0)
        score = self.lm_passes.score_trees if self.packs_questions else self.lm_passes.score_copies
        every_answer = [answer for own in answers for answer in own]
        scores = iter(log_likelihoods(score(packs, answers, visual), every_answer))
        return [list(islice(scores, len(own))) for own in answers]

    def compile_step(self, options: Mapping[str, Any]) -> None:
        if self.packs_questions and can_decode_statically(type(self.lm.model)):
            self.compiled_step = CompiledStep(self._text_config, options)
        else:
            super().compile_step(options)

    def embed(self, samples: Sequence[Sample], visual: Tokens) -> dict[str, Any]:
        rows = [prompt.ids for prompt in self._prompts(samples, visual, new_tokens=1)]
        inputs, mask, positions = self.lm_passes.splice(pad_rows(rows), visual)
        position_ids = {'position_ids': positions} if self._takes_positions else {}
        return {**inputs, 'attention_mask': mask.long(), **position_ids}

    def _inherits(self, method: str) -> bool:
        """Whether no plugin overrides `method`. Only then may a faster route go around it."""
        return getattr(getattr(self, method), '__func__', None) is getattr(TransformersLM, method)

    def _embed_ids(self, rows: Sequence[list[int]]) -> Tokens:
        ids = pad_rows(rows)
        return Tokens(self.lm_passes.embed(ids), mirrored(ids != PADDING, self.lm.model.device))

    def _prompts(self, samples: Sequence[Sample], visual: Tokens, new_tokens: int) -> list[Prompt]:
        prompts = self.full_prompts(samples, visual, with_answer=new_tokens == 0)
        for sample, prompt in zip(samples, prompts, strict=True):
            self.check_length(sample, prompt, new_tokens)
        return prompts
