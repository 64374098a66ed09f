import inspect
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from itertools import groupby, islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence
from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, GenerationConfig

from hopmm.compat.transformers_cache import kv_cache_name
from hopmm.compat.transformers_logs import quiet_transformers
from hopmm.errors import UserError, first_line
from hopmm.models.llms.base import LLM
from hopmm.models.llms.byte_tokenizer import build_byte_tokenizer
from hopmm.models.llms.decoding import decode_greedily, pack_decoder, row_decoder
from hopmm.models.llms.int4 import Int4Backbone, save_int4
from hopmm.models.llms.packing import SHARED, Pack, block_mask, find_packs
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
from hopmm.structures import Listener, Prediction, Sample, Tokens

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
            mask, is_frame: (samples, length). The second is True where `visual`'s real tokens go.
        """
        return (mask.cumsum(1) - 1).clamp(min=0), {}

    def tokenize(self, text: str) -> list[int]:
        return self.prompts.tokenize(text)

    def spell(self, ids: Sequence[int]) -> str:
        runs = ((is_frame, list(run)) for is_frame, run in groupby(ids, lambda i: i == FRAME))
        return ''.join(
            '<frame>' * len(r) if frame else self.tokenizer.decode(r) for frame, r in runs
        )

    def encode(self, sample: Sample, with_answer: bool) -> Prompt:
        return self.prompts.encode(sample, with_answer)

    def embed_texts(self, texts: Sequence[str]) -> Tokens:
        ids, mask = self._pad([self.tokenize(text) for text in texts])
        return Tokens(self._embed(ids), mask)

    def forward(self, samples: Sequence[Sample], visual: Tokens) -> tuple[Tensor, Tensor]:
        prompts = self._prompts(samples, visual, new_tokens=0)
        if packs := self._packs(samples, prompts, visual):
            return self._learn_packed(packs, prompts, visual)
        inputs, positions, extras = self._splice([p.ids + p.answer[:-1] for p in prompts], visual)
        # Rows end together, so an answer of n tokens is predicted at its row's last n positions.
        targets, is_target = self._pad([prompt.answer for prompt in prompts])
        wanted = pad(is_target, (inputs.mask.shape[1] - is_target.shape[1], 0))
        output = self._run(inputs.values, inputs.mask, positions, wanted, use_cache=False, **extras)
        return output.logits[0], targets[is_target]

    @torch.no_grad()
    def generate(
        self,
        samples: Sequence[Sample],
        visual: Tokens,
        max_new_tokens: int,
        listener: Listener | None = None,
    ) -> list[Prediction]:
        prompts = self._prompts(samples, visual, max_new_tokens)
        if packs := self._packs(samples, prompts, visual):
            decoder = pack_decoder(self, packs, visual)
        else:
            decoder = row_decoder(self, [prompt.ids for prompt in prompts], visual)
        lengths = [len(prompt.ids) for prompt in prompts]
        return decode_greedily(self, decoder, lengths, max_new_tokens, listener)

    def embed(self, samples: Sequence[Sample], visual: Tokens) -> dict[str, Any]:
        rows = [prompt.ids for prompt in self._prompts(samples, visual, new_tokens=1)]
        inputs, positions, extras = self._splice(rows, visual)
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

    def _decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=True).strip()

    def _prompts(self, samples: Sequence[Sample], visual: Tokens, new_tokens: int) -> list[Prompt]:
        lengths = iter(visual.mask.sum(dim=1).tolist())
        prompts = []
        for sample in samples:
            prompt = self.encode(sample, with_answer=new_tokens == 0)
            prompts.append(prompt.with_frames(list(islice(lengths, len(sample.frames)))))
            self.check_length(sample, prompts[-1], new_tokens)
        return prompts

    def _packs(
        self, samples: Sequence[Sample], prompts: Sequence[Prompt], visual: Tokens
    ) -> list[Pack] | None:
        config = self.lm.model.config
        can_pack = (
            config.model_type in _TAKE_BLOCK_MASKS
            and config._attn_implementation in ('sdpa', 'eager')
            and not getattr(config, 'use_sliding_window', False)
        )
        return find_packs(samples, [p.ids for p in prompts], visual) if can_pack else None

    def _learn_packed(
        self, packs: Sequence[Pack], prompts: Sequence[Prompt], visual: Tokens
    ) -> tuple[Tensor, Tensor]:
        packs = [
            replace(pack, rests={i: r + prompts[i].answer[:-1] for i, r in pack.rests.items()})
            for pack in packs
        ]
        frames = visual.take([row for pack in packs for row in pack.frames])
        inputs, positions, extras = self._splice([p.start + p.ids for p in packs], frames)
        owners, is_real = self._pad([[SHARED] * len(p.start) + p.owners for p in packs])
        # Each rest goes back by the length of those before it.
        back = [[0] * len(p.start) + [n - s for n, s in enumerate(p.steps, 1)] for p in packs]
        places = {}
        for row, pack in enumerate(packs):
            end = owners.shape[1] - len(pack.ids)
            for index, rest in pack.rests.items():
                end += len(rest)
                places[index] = [(row, n) for n in range(end - len(prompts[index].answer), end)]
        wanted = owners.new_tensor([place for i in sorted(places) for place in places[i]]).unbind(1)
        mask = block_mask(owners.masked_fill(~is_real, -1), owners.shape[1], inputs.values.dtype)
        positions = positions - self._pad(back)[0]
        output = self._run(inputs.values, mask, positions, wanted, use_cache=False, **extras)
        return output.logits[0], owners.new_tensor([t for p in prompts for t in p.answer])

    def _splice(self, rows: Sequence[list[int]], visual: Tokens) -> tuple[Tokens, Tensor, dict]:
        """The rows' embeddings with the frames in their places, and what `place` gives."""
        ids, mask = self._pad(rows)
        text, is_frame = self._embed(ids.clamp(min=0)), ids == FRAME
        frames = visual.values[visual.mask].to(text.dtype)
        inputs = Tokens(text.masked_scatter(is_frame[..., None], frames), mask)
        return inputs, *self.place(mask, is_frame, visual)

    def _run(
        self, embeddings: Tensor, mask: Tensor, positions: Tensor, wanted: Any, **options: Any
    ) -> Any:
        """Runs the LM with logits at the index `wanted` only, as (1, wanted, vocabulary)."""
        mask = mask.long() if mask.ndim == 2 else mask
        if self._takes_positions:
            options['position_ids'] = positions
        # A hook, not a call of the head: some models scale or cap their logits after it.
        head = self.lm.model.get_output_embeddings()
        with head.register_forward_pre_hook(lambda _, states: states[0][wanted][None]):
            return self.lm(inputs_embeds=embeddings, attention_mask=mask, **options)

    def _embed(self, ids: Tensor) -> Tensor:
        return self.lm.model.get_input_embeddings()(ids)

    def _pad(self, rows: Sequence[list[int]]) -> tuple[Tensor, Tensor]:
        """Ids and mask, padded on the left so that every row's next token comes at the end."""
        tensors = [torch.tensor(row, dtype=torch.long) for row in rows]
        ids = pad_sequence(tensors, batch_first=True, padding_value=-1, padding_side='left')
        ids = ids.to(self.lm.model.device)
        return ids.masked_fill(ids == -1, 0), ids != -1
