from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, GenerationConfig

from hopmm.errors import UserError
from hopmm.models.llms.byte_tokenizer import build_byte_tokenizer
from hopmm.models.llms.frame_labels import FrameLabels
from hopmm.models.llms.int4 import Int4Backbone, save_int4
from hopmm.models.llms.lora import make_plain
from hopmm.models.llms.prompt import PromptEncoder
from hopmm.models.llms.templates import choose_template
from hopmm.models.llms.transformers_lm import TransformersLM, building_an_lm
from hopmm.models.pretrained.hub import (
    LLAVA,
    USE_BASE,
    is_weights_file,
    read_architecture,
    read_config,
    read_tokenizer,
)
from hopmm.models.pretrained.modules import Backbone
from hopmm.models.pretrained.weights import VLM_PARTS
from hopmm.registry import LLMS
from hopmm.utils.compat.transformers_logs import quiet_transformers

_LAYOUTS = (
    {'model.text_model.': 'model.', 'lm_head.': 'lm_head.'},  # SmolVLM
    {'language_model.': ''},  # llava-hf
    {'model.language_model.': 'model.', 'lm_head.': 'lm_head.'},  # the same, as newly saved
    {'llm.': ''},  # xtuner
    {'': ''},  # an LLM on its own, or the original LLaVA
)
_IGNORED = (
    *('inv_freq', '.attn.masked_bias', '.attention.masked_bias'),  # derived from the config
    *('model.mm_projector.', 'model.vision_tower.'),  # the original LLaVA's other parts
)


@LLMS.register_module()
class HFCausalLM(TransformersLM):
    """A causal language model of transformers.

    It loads a standalone LLM, or the LLM inside a SmolVLM or LLaVA checkpoint of any layout.

    Args:
        pretrained: A Hugging Face Hub name, a folder or a weights file. None gives random weights.
        architecture: The model's config, as a dict or as the name of a model that has it. By
            default it is read from `pretrained`.
        tokenizer: The tokenizer's name or folder. By default it is that of `pretrained`. With
            neither, each byte is a token.
        template: A name from `TEMPLATES`, or a dict of a `Template`'s fields. The default is the
            model family's template, else the tokenizer's chat template, else `plain`.
        freeze: Whether to freeze the whole LLM.
        freeze_embeddings: Whether to freeze the input embeddings and the output layer.
        max_length: The longest sequence, in tokens. The default is the model's
            `max_position_embeddings`.
        lora: Arguments of peft's `LoraConfig`. The LLM's own weights are then frozen.
        quantize: `nf4` stores the layers' frozen weights in 4 bits, which with `lora` is QLoRA.
            `int4` loads the output of `hopmm quantize`.
        recompute: Whether to use activation checkpointing, which runs each layer again in the
            backward pass to save memory.
        attention: transformers' attention implementation: `sdpa`, `flash_attention_2` or `eager`.
        frame_label: The template of the text before each frame. Injected from `model.frame_label`.

    Examples:
        >>> from hopmm.models.llms import HFCausalLM
        >>> from hopmm.structures import Sample
        >>> sizes = dict(hidden_size=32, intermediate_size=64, num_attention_heads=2)
        >>> architecture = dict(model_type='llama', num_hidden_layers=1, vocab_size=320, **sizes)
        >>> llm = HFCausalLM(pretrained=None, architecture=architecture)
        >>> prompt = llm.encode(Sample('Go?', references=['No.']), with_answer=True)
        >>> print(llm.decode_prompt(prompt.ids + prompt.answer))
        <s>Question: Go?
        Answer: No.</s>
    """

    prompts: PromptEncoder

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
        frame_label: str | None = None,
    ) -> None:
        super().__init__()
        model_class, config = self.choose_model(pretrained, architecture)
        freeze = freeze or lora is not None
        if quantize not in (None, 'int4') and (quantize != 'nf4' or not freeze):
            raise UserError(f"quantize is {quantize!r}; it takes 'nf4', beside `lora` or `freeze`")
        if attention is not None:
            config._attn_implementation = attention
        with building_an_lm(attention):
            lm = (
                Int4Backbone(model_class, config, pretrained)
                if quantize == 'int4'
                else Backbone(
                    model_class, config, pretrained, _LAYOUTS, _IGNORED, freeze, VLM_PARTS
                )
            )
        lm.load_options = {'attn_implementation': attention} if attention else {}
        if freeze_embeddings:
            lm.model.get_input_embeddings().requires_grad_(False)
            lm.model.get_output_embeddings().requires_grad_(False)
        self._set_up(lm, max_length, lora, quantize, recompute)

        home = pretrained  # where the tokenizer and the template come from
        if pretrained is None or is_weights_file(pretrained):
            home = architecture if isinstance(architecture, str) else None
            if pretrained and not (tokenizer or home):
                raise UserError(f'{pretrained} holds weights alone; name their `tokenizer`')
        vocabulary = tokenizer or home
        self.tokenizer = read_tokenizer(vocabulary) if vocabulary else build_byte_tokenizer()
        base = read_config(home).model_type if home and template is None else ''
        labels = None if frame_label is None else FrameLabels(frame_label)
        self.prompts = PromptEncoder(
            self.tokenizer, choose_template(template, base, self.tokenizer), labels
        )

    def choose_model(
        self, pretrained: str | None, architecture: Mapping | str | None
    ) -> tuple[Any, Any]:
        """Chooses the model class and its config. Override it to use another class.

        Args:
            pretrained: As given to the constructor.
            architecture: As given to the constructor.

        Returns:
            The language model's class.
            Its transformers config.
        """
        settings = read_architecture(pretrained, architecture, 'text_config')
        kind = settings.pop('model_type', None)
        if kind not in CONFIG_MAPPING or CONFIG_MAPPING[kind] not in MODEL_FOR_CAUSAL_LM_MAPPING:
            advice = f'; if it is part of a VLM, {USE_BASE}'
            raise UserError(
                f'model_type {kind!r} is no causal language model of transformers{advice}'
            )
        return MODEL_FOR_CAUSAL_LM_MAPPING[CONFIG_MAPPING[kind]], CONFIG_MAPPING[kind](**settings)

    def export(self, folder: Path) -> dict[str, Any]:
        lm = self.lm.model
        make_plain(lm)
        lm.generation_config = GenerationConfig(
            eos_token_id=sorted(self.prompts.stop_ids), pad_token_id=self.prompts.stop_id
        )
        with quiet_transformers():
            if is_int4 := self.quantize == 'int4':
                save_int4(lm, folder)
            else:
                lm.save_pretrained(folder, max_shard_size='5GB')
            self.tokenizer.save_pretrained(folder)
        settings = {'template': asdict(self.prompts.template), 'max_length': self.max_length}
        return settings | ({'quantize': 'int4'} if is_int4 else {})
