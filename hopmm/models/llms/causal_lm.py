import inspect
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from itertools import groupby, islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, GenerationConfig

from hopmm.compat.cpu_few_rows import fast_on_few_rows
from hopmm.compat.transformers_cache import can_decode_statically, kv_cache_name
from hopmm.compat.transformers_logs import quiet_transformers
from hopmm.errors import UserError, first_line
from hopmm.models.llms.base import LLM
from hopmm.models.llms.byte_tokenizer import build_byte_tokenizer
from hopmm.models.llms.compiled_step import CompiledStep
from hopmm.models.llms.int4 import Int4Backbone, save_int4
from hopmm.models.llms.kv_cache import CacheState, FixedRows, OwnRows, SharedRows
from hopmm.models.llms.packing import PADDING, Pack, find_packs, pad_rows
from hopmm.models.llms.passes import Passes
from hopmm.models.llms.prompt import FRAME, Prompt, PromptEncoder
from hopmm.models.llms.savings import (
    add_lora,
    lora_config,
    make_plain,
    quantize_nf4,
    recompute_activations,
)
from hopmm.models.llms.templates import choose_template
from hopmm.models.pretrained.hub import (
    LLAVA,
    is_weights_file,
    read_architecture,
    read_config,
    read_tokenizer,
)
from hopmm.models.pretrained.modules import Backbone
from hopmm.models.pretrained.weights import VLM_PARTS
from hopmm.registry import LLMS
from hopmm.structures import PreparedBatch, Sample, Tokens
from hopmm.structures.transfer import mirrored, on_host, to_device

_LAYOUTS = (
    {'model.text_model.': 'model.', 'lm_head.': 'lm_head.'},  # SmolVLM
    {'language_model.': ''},  # llava-hf
    {'model.language_model.': 'model.', 'lm_head.': 'lm_head.'},  # the same, as newly saved
    {'llm.': ''},  # xtuner
    {'': ''},  # an LLM on its own, or the original LLaVA
)
# Their layers mix tokens by full attention alone, and take any mask and positions.
_TAKE_BLOCK_MASKS = ('llama', 'qwen2', 'qwen3', 'qwen3_vl_text')
_IGNORED = (
    *('inv_freq', '.attn.masked_bias', '.attention.masked_bias'),  # derived from the config
    *('model.mm_projector.', 'model.vision_tower.'),  # the original LLaVA's other parts
)


@LLMS.register_module()
class HFCausalLM(LLM):
    """A causal LM of transformers, on its own or inside a SmolVLM or a LLaVA in any layout.

    Args:
        tokenizer: By default that of `pretrained`; with neither, one token a byte.
        template: A name from `TEMPLATES`, or a `Template`'s fields. See `choose_template`.
        freeze: Keeps the whole LLM as it is.
        freeze_embeddings: Keeps the input embeddings and the output layer as they are.
        max_length: The longest sequence, by default the model's number of positions.
        lora: Arguments of peft's `LoraConfig`. The LLM's own weights are then frozen.
        quantize: `nf4` holds the layers' frozen weights in 4 bits; with `lora`, that is QLoRA.
            `int4` opens what `hopmm quantize` has written.
        recompute: Activation checkpointing: each layer runs again in the backward pass.
        attention: One of transformers' kernels: `sdpa`, `flash_attention_2` or `eager`.
    """

    def __init__(
        self,
        pretrained: str | None = LLAVA,
        architecture: Mapping | str | None = None,
        tokenizer: str | None = None,
        template: str | Mapping | None = None,
        freeze: bool = False,
        freeze_embeddings: bool = False,
        max_length: int | None = None,
        lora: Mapping | None = None,
        quantize: str | None = None,
        recompute: bool = False,
        attention: str | None = None,
    ) -> None:
        super().__init__()
        model_class, config = self.choose_model(pretrained, architecture)
        freeze = freeze or lora is not None
        if quantize not in (None, 'int4') and (quantize != 'nf4' or not freeze):
            raise UserError(f"quantize is {quantize!r}; it takes 'nf4', beside `lora` or `freeze`")
        self.lora = None if lora is None else lora_config(lora)
        self.quantize, self.recompute, self._is_prepared = quantize, recompute, False
        if attention is not None:
            config._attn_implementation = attention
        try:
            self.lm: Any = (
                Int4Backbone(model_class, config, pretrained)
                if quantize == 'int4'
                else Backbone(
                    model_class, config, pretrained, _LAYOUTS, _IGNORED, freeze, VLM_PARTS
                )
            )
        except (ImportError, ValueError) as error:
            remedy = '; run: pip install flash-attn' if 'flash' in str(attention) else ''
            raise UserError(f'{first_line(error)}{remedy}') from error
        self.lm.load_options = {'attn_implementation': attention} if attention else {}
        embeddings = self.lm.model.get_input_embeddings()
        if freeze_embeddings:
            embeddings.requires_grad_(False)
            self.lm.model.get_output_embeddings().requires_grad_(False)
        self.width = embeddings.embedding_dim
        self.max_length = max_length or getattr(config, 'max_position_embeddings', None)
        self._cache_name = kv_cache_name(model_class, config)
        self._takes_positions = 'position_ids' in inspect.signature(model_class.forward).parameters
        self.compiled_step: CompiledStep | None = None

        home = pretrained  # of the tokenizer and the template
        if pretrained is None or is_weights_file(pretrained):
            home = architecture if isinstance(architecture, str) else None
            if pretrained and not (tokenizer or home):
                raise UserError(f'{pretrained} holds weights alone; name their `tokenizer`')
        vocabulary = tokenizer or home
        self.tokenizer = read_tokenizer(vocabulary) if vocabulary else build_byte_tokenizer()
        base = read_config(home).model_type if home and template is None else ''
        self.prompts = PromptEncoder(
            self.tokenizer, choose_template(template, base, self.tokenizer)
        )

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

    def choose_model(
        self, pretrained: str | None, architecture: Mapping | str | None
    ) -> tuple[Any, Any]:
        """transformers' class for the LM, and its config."""
        settings = read_architecture(pretrained, architecture, 'text_config')
        kind = settings.pop('model_type', None)
        if kind not in CONFIG_MAPPING or CONFIG_MAPPING[kind] not in MODEL_FOR_CAUSAL_LM_MAPPING:
            raise UserError(f'model_type {kind!r} is no causal language model of transformers')
        return MODEL_FOR_CAUSAL_LM_MAPPING[CONFIG_MAPPING[kind]], CONFIG_MAPPING[kind](**settings)

    def place(self, mask: Tensor, is_frame: Tensor, visual: Tokens) -> tuple[Tensor, dict]:
        """The positions of a padded batch, and any further inputs of the LM's first pass over it.

        Args:
            mask, is_frame: (B, T). The second is True where `visual`'s real tokens go.
                `on_host` gives either without reading the device.
        """
        return (mask.cumsum(1) - 1).clamp(min=0), {}

    def tokenize(self, text: str) -> list[int]:
        return self.prompts.tokenize(text)

    def detokenize(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=True).strip()

    def is_stop_token(self, token: int) -> bool:
        return token in self.prompts.stop_ids

    @property
    def prompt_encoder(self) -> PromptEncoder | None:
        return self.prompts if self._inherits('encode') and self._inherits('tokenize') else None

    @property
    def lm_passes(self) -> Passes:
        needs_no_mask = self._takes_block_masks and self._inherits('place')
        return Passes(self.lm, self.place, self._cache_name, self._takes_positions, needs_no_mask)

    def spell(self, ids: Sequence[int]) -> str:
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
        if packs := self._packs(samples, prompts, visual):
            return self.lm_passes.learn_packs(packs, prompts, visual), targets
        return self.lm_passes.learn_rows(prompts, visual), targets

    @torch.no_grad()
    def prefill(
        self, samples: Sequence[Sample], visual: Tokens, max_new_tokens: int
    ) -> tuple[Tensor, CacheState]:
        prompts = self._prompts(samples, visual, max_new_tokens)
        if packs := self._packs(samples, prompts, visual):
            prefilled = self.lm_passes.prefill_packs(packs, visual)
        else:
            prefilled = self.lm_passes.prefill_rows([prompt.ids for prompt in prompts], visual)
        # FSDP's hooks on each layer would cut the graph to pieces.
        if self.compiled_step and not any(isinstance(each, FSDPModule) for each in self.layers):
            return prefilled.logits, self.compiled_step.start(prefilled, max_new_tokens)
        return prefilled.logits, (SharedRows if packs else OwnRows)(prefilled, max_new_tokens)

    @torch.no_grad()
    def step(self, state: Any, tokens: Tensor, keep: Sequence[int] | None = None) -> Tensor:
        if keep is not None:
            state.keep(keep)
        if self.compiled_step and isinstance(state, FixedRows):
            return self.compiled_step(self.lm_passes, state, tokens)
        with fast_on_few_rows(self.lm, tokens.device):
            logits, state.cache = self.lm_passes.decode(state.cache, *state.advance(tokens))
        return state.by_sample(logits)

    def compile_step(self, options: Mapping[str, Any]) -> None:
        if self._takes_block_masks and can_decode_statically(type(self.lm.model)):
            self.compiled_step = CompiledStep(self.lm.model.config, options)
        else:
            super().compile_step(options)

    def embed(self, samples: Sequence[Sample], visual: Tokens) -> dict[str, Any]:
        rows = [prompt.ids for prompt in self._prompts(samples, visual, new_tokens=1)]
        inputs, positions, extras = self.lm_passes.splice(pad_rows(rows), visual)
        extras |= {'position_ids': positions} if self._takes_positions else {}
        return {'inputs_embeds': inputs.values, 'attention_mask': inputs.mask.long(), **extras}

    def export(self, folder: Path) -> dict[str, Any]:
        lm, stops = self.lm.model, self.prompts.stop_ids - {None}
        make_plain(lm)
        lm.generation_config = GenerationConfig(
            eos_token_id=sorted(stops), pad_token_id=self.prompts.stop_id
        )
        with quiet_transformers():
            if is_int4 := self.quantize == 'int4':
                save_int4(lm, folder)
            else:
                lm.save_pretrained(folder, max_shard_size='5GB')
            self.tokenizer.save_pretrained(folder)
        settings = {'template': asdict(self.prompts.template), 'max_length': self.max_length}
        return settings | ({'quantize': 'int4'} if is_int4 else {})

    @property
    def _takes_block_masks(self) -> bool:
        config = self.lm.model.config
        return (
            config.model_type in _TAKE_BLOCK_MASKS
            and config._attn_implementation in ('sdpa', 'eager')
            and not getattr(config, 'use_sliding_window', False)
        )

    def _inherits(self, method: str) -> bool:
        return getattr(getattr(self, method), '__func__', None) is getattr(HFCausalLM, method)

    def _embed_ids(self, rows: Sequence[list[int]]) -> Tokens:
        ids = pad_rows(rows)
        return Tokens(self.lm_passes.embed(ids), mirrored(ids != PADDING, self.lm.model.device))

    def _prompts(self, samples: Sequence[Sample], visual: Tokens, new_tokens: int) -> list[Prompt]:
        lengths, with_answer = iter(on_host(visual.mask).sum(dim=1).tolist()), new_tokens == 0
        prompts = []
        for index, sample in enumerate(samples):
            prompt = samples.token_ids[index].prompt if isinstance(samples, PreparedBatch) else None
            if prompt is None or bool(prompt.answer) != with_answer:
                prompt = self.encode(sample, with_answer)
            prompts.append(prompt.with_frames(list(islice(lengths, len(sample.frames)))))
            self.check_length(sample, prompts[-1], new_tokens)
        return prompts

    def _packs(
        self, samples: Sequence[Sample], prompts: Sequence[Prompt], visual: Tokens
    ) -> list[Pack] | None:
        rows = [prompt.ids for prompt in prompts]
        return find_packs(samples, rows, visual) if self._takes_block_masks else None
