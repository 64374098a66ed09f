from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, GenerationConfig

from hopmm.errors import UserError
from hopmm.models.llms.int4 import Int4Backbone, save_int4
from hopmm.models.llms.memory_saving import make_plain
from hopmm.models.llms.prompt import PromptEncoder
from hopmm.models.llms.templates import build_byte_tokenizer, choose_template
from hopmm.models.llms.transformers_lm import TransformersLM
from hopmm.models.pretrained.hub import (
    LLAVA,
    USE_BASE,
    is_weights_file,
    read_architecture,
    read_config,
    read_tokenizer,
)
from hopmm.models.pretrained.modules import Backbone, Pretrained
from hopmm.models.pretrained.weights import VLM_PARTS
from hopmm.registry import LLMS
from hopmm.utils.compat.transformers_building import quiet_transformers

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
        **options: The arguments of `TransformersLM`, such as `lora`, `quantize` and `freeze`.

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
        **options: Any,
    ) -> None:
        self._origin = pretrained, architecture
        super().__init__(**options)
        home = pretrained  # where the tokenizer and the template come from
        if pretrained is None or is_weights_file(pretrained):
            home = architecture if isinstance(architecture, str) else None
            if pretrained and not (tokenizer or home):
                raise UserError(f'{pretrained} holds weights alone; name their `tokenizer`')
        vocabulary = tokenizer or home
        self.tokenizer = read_tokenizer(vocabulary) if vocabulary else build_byte_tokenizer()
        base = read_config(home).model_type if home and template is None else ''
        self.prompts = PromptEncoder(
            self.tokenizer, choose_template(template, base, self.tokenizer), self.labels
        )

    def build_lm(self, options: Mapping[str, Any]) -> Pretrained:
        (model_class, config), source = self.choose_model(*self._origin), self._origin[0]
        if options:
            config._attn_implementation = options['attn_implementation']
        if self.quantize == 'int4':
            return Int4Backbone(model_class, config, source)
        lm = Backbone(model_class, config, source, _LAYOUTS, _IGNORED, others=VLM_PARTS)
        lm.load_options = options
        self.mark_trainable(lm.model)
        return lm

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
