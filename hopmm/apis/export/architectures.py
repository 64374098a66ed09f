"""Finds the transformers VLM and the chat template that equal a model's three parts."""

import json
from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import transformers
from torch import nn

from hopmm.errors import import_extra
from hopmm.models.adapters import MLPAdapter, PixelShuffleAdapter
from hopmm.models.encoders import CLIPEncoder, SigLIPEncoder
from hopmm.models.llms import HFCausalLM
from hopmm.models.llms.prompt import PromptEncoder
from hopmm.models.stored_qwen3_vl import PatchMergerAdapter, Qwen3VLEncoder, Qwen3VLLM


class Architecture(NamedTuple):
    config: Any
    processor: Any
    modules: Mapping[str, nn.Module]
    """hopmm's modules, by their names in the transformers model."""
    own_marks: tuple[str, str] = ('', '')
    """What the processor puts before and after an image's tokens."""


Describe = Callable[[Any, Any], Architecture]
"""Builds an `Architecture` from hopmm's model and a tokenizer, to which it may add tokens."""


def describer_of(model: Any) -> Describe | None:
    encoder, adapter, llm = model.encoder, model.adapter, model.llm
    if isinstance(llm, Qwen3VLLM):
        is_whole = isinstance(encoder, Qwen3VLEncoder) and isinstance(adapter, PatchMergerAdapter)
        return _qwen3_vl if is_whole else None
    if not isinstance(llm, HFCausalLM):
        return None
    if isinstance(encoder, SigLIPEncoder) and isinstance(adapter, PixelShuffleAdapter):
        return _smolvlm if encoder.view.mode == 'stretch' else None
    if isinstance(encoder, CLIPEncoder) and isinstance(adapter, MLPAdapter):
        return _llava if adapter.pool_to is None else None
    return None


def as_chat_template(
    prompts: PromptEncoder, processor: Any, has_words: bool, own_marks: tuple[str, str]
) -> str:
    """Converts the prompt's `Template` to a Jinja chat template.

    Args:
        prompts: The LLM's prompt encoder.
        processor: The export's processor. Its tokenizer must add neither a BOS token nor a
            leading space.
        has_words: Whether the model has hints in words.
        own_marks: The text that the processor itself puts before and after an image's tokens.
    """
    template, bos = prompts.template, prompts.tokenizer.bos_token or ''

    def space_after(prefix: str) -> str:
        """Returns the space, if any, that hopmm's tokenizer inserts between `prefix` and a word."""
        ids = prompts.tokenizer.encode(f'{prefix}a', add_special_tokens=False)
        return ' ' * processor.tokenizer.decode(ids).endswith(' a')

    values = asdict(template) | dict(
        bos=bos if template.bos else '',
        before_frame=template.before_frame.removesuffix(own_marks[0]),
        after_frame=template.after_frame.removeprefix(own_marks[1]),
        next_turn=template.next_turn.replace(bos, bos + space_after(bos))
        if bos
        else template.next_turn,
        stop=prompts.stop,
        image=processor.image_token,
        word_start=space_after(''),
        has_words=has_words,
    )
    del values['other_stops']
    lines = (
        f'{{%- set {k} = {json.dumps(v, ensure_ascii=False)} -%}}\n' for k, v in values.items()
    )
    return ''.join(lines) + Path(__file__).with_name('chat_template.jinja').read_text('utf-8')


def _smolvlm(model: Any, tokenizer: Any) -> Architecture:
    lm, tower, view = model.llm.lm.model, model.encoder.tower.model, model.encoder.view
    around, whole, scale = '<fake_token_around_image>', '<global-img>', model.adapter.scale_factor
    (image_id,) = _special_ids(tokenizer, '<image>')
    sizes = dict(size={'longest_edge': 4 * view.size}, max_image_size={'longest_edge': view.size})
    length = (view.size // view.patch_size // scale) ** 2
    template = model.llm.prompts.template
    is_stock = (template.before_frame, template.after_frame) == (around + whole, around)
    if model.word_hints or not is_stock:
        # Words stand before an image's closing token. Only SmolVLM 2's processor can be told to
        # leave the tokens around an image to the chat template.
        import_extra('num2words', 'smolvlm', "SmolVLM 2's processor")
        kind, marks = 'smolvlm', (whole if is_stock else '', '')
        for name, token in (('global_image_token', marks[0]), ('fake_image_token', '')):
            setattr(tokenizer, name, token)
            tokenizer.init_kwargs[name] = token
        images = transformers.SmolVLMImageProcessor(do_image_splitting=False, **sizes)
        videos = transformers.SmolVLMVideoProcessor()
        processor = transformers.SmolVLMProcessor(images, tokenizer, videos, length)
    else:
        kind, marks = 'idefics3', (around + whole, around)
        images = transformers.Idefics3ImageProcessor(do_image_splitting=False, **sizes)
        processor = transformers.Idefics3Processor(images, tokenizer, length)
    config = transformers.AutoConfig.for_model(
        kind,
        vision_config=_settings_of(tower.config),
        text_config=deepcopy(lm.config),
        scale_factor=scale,
        image_token_id=image_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    modules = {
        'model.vision_model': tower,
        'model.connector.modality_projection.proj': model.adapter.projector.model,
        'model.text_model': lm.base_model,
    }
    return Architecture(config, processor, modules, marks)


def _llava(model: Any, tokenizer: Any) -> Architecture:
    lm, tower, view = model.llm.lm.model, model.encoder.tower.model, model.encoder.view
    (image_id,) = _special_ids(tokenizer, '<image>')
    pads, square = view.mode == 'pad', {'height': view.size, 'width': view.size}
    size = {'shortest_edge': view.size} if pads else square
    images = transformers.LlavaImageProcessor(do_pad=pads, size=size, crop_size=square)
    config = transformers.LlavaConfig(
        vision_config=deepcopy(tower.config),
        text_config=deepcopy(lm.config),
        image_token_index=image_id,
        image_seq_length=(view.size // view.patch_size) ** 2,
        vision_feature_layer=model.encoder.layer,
    )
    processor = transformers.LlavaProcessor(
        images, tokenizer, view.patch_size, 'default', num_additional_image_tokens=1
    )
    modules = {
        'model.vision_tower': tower,
        'model.multi_modal_projector': model.adapter.projector.model,
        'model.language_model': lm.base_model,
    }
    return Architecture(config, processor, modules)


def _qwen3_vl(model: Any, tokenizer: Any) -> Architecture:
    lm, encoder, mergers = model.llm.lm.model, model.encoder, model.adapter.mergers.model
    names = '<|image_pad|>', '<|video_pad|>', '<|vision_start|>', '<|vision_end|>'
    keys = 'image_token_id', 'video_token_id', 'vision_start_token_id', 'vision_end_token_id'
    config = transformers.Qwen3VLConfig(
        vision_config=_settings_of(encoder.tower.model.config)
        | {'out_hidden_size': model.llm.width},
        text_config=_settings_of(lm.config),
        **dict(zip(keys, _special_ids(tokenizer, *names), strict=True)),
    )
    patches = dict(
        patch_size=encoder.view.patch_size,
        merge_size=encoder.merge_size,
        temporal_patch_size=encoder.frames_a_patch,
        image_mean=[0.5] * 3,
        image_std=[0.5] * 3,
    )
    size = {'shortest_edge': encoder.view.min_pixels, 'longest_edge': encoder.view.max_pixels}
    processor = transformers.Qwen3VLProcessor(
        transformers.Qwen2VLImageProcessor(size=size, **patches),
        tokenizer,
        transformers.Qwen3VLVideoProcessor(**patches),
    )
    modules = {
        'model.visual': encoder.tower.model,
        'model.visual.merger': mergers['main'],
        'model.visual.deepstack_merger_list': mergers['side'],
        'model.language_model': lm.base_model,
    }
    return Architecture(config, processor, modules)


def _special_ids(tokenizer: Any, *tokens: str) -> list[int]:
    """Returns the tokens' ids, after adding any that the tokenizer lacks."""
    tokenizer.add_tokens(list(tokens), special_tokens=True)
    return tokenizer.convert_tokens_to_ids(list(tokens))


def _settings_of(config: Any) -> dict[str, Any]:
    return {key: value for key, value in config.to_dict().items() if key != 'model_type'}
