"""Writes the folder that `AutoModelForImageTextToText` and `AutoProcessor` open."""

from copy import copy
from pathlib import Path
from typing import Any

import torch
import transformers

from hopmm.errors import UserError
from hopmm.models.hop import HoP
from hopmm.models.llms.lora import make_plain
from hopmm.models.plain.architectures import describer_of
from hopmm.models.plain.template import as_chat_template
from hopmm.models.pretrained.modules import without_parameters
from hopmm.models.remote.llm import RemoteLLM, why_not_remote
from hopmm.models.vlm import VLMLanguageModel
from hopmm.models.vlm.marker import Marker
from hopmm.models.vlm.saving import save_base
from hopmm.utils.compat.transformers_files import IS_VERSION_4, UPGRADE
from hopmm.utils.compat.transformers_logs import quiet_transformers


def check_plain(model: HoP) -> None:
    """Refuses a model that has no equivalent in transformers, and says how else to serve it."""
    if IS_VERSION_4:
        raise UserError(f'a plain export needs transformers 5; run: {UPGRADE}')
    if isinstance(model.llm, RemoteLLM):
        raise UserError('`messages` is for a model that is loaded without an engine_url')
    if reason := _obstacle(model):
        route = 'hopmm serve' if why_not_remote(model.llm) else 'vLLM behind hopmm, by --engine-url'
        raise UserError(
            f'this model has no plain form: {reason}; export it without --format, and serve it '
            f'with {route} (see docs/deploy.md)'
        )


def write_plain(folder: Path, model: HoP) -> None:
    """Saves the model as a plain transformers VLM. This merges the model's LoRAs in place."""
    llm: Any = model.llm
    with quiet_transformers():
        if isinstance(llm, VLMLanguageModel):
            save_base(folder, model.encoder, model.adapter, llm)
            processor = _processor_of_base(llm)
        else:
            processor = _write_parts(folder, model)
        processor.save_pretrained(folder)
        # The export decodes greedily, as hopmm does, whatever the base's own settings were.
        stops = sorted(llm.prompts.stop_ids)
        decoding = transformers.GenerationConfig(
            eos_token_id=stops, pad_token_id=llm.prompts.stop_id
        )
        decoding.save_pretrained(folder)
    Marker.of(model).write(folder)


def _obstacle(model: HoP) -> str | None:
    llm: Any = model.llm
    if model.fusion is not None or model.reducer is not None:
        return (
            f'its {"fusion" if model.fusion else "reducer"} stands between the frames and the LLM'
        )
    if getattr(llm, 'quantize', None) == 'int4':
        return 'only hopmm reads its 4-bit weights'
    if not isinstance(llm, VLMLanguageModel):
        parts = ', '.join(type(part).__name__ for part in (model.encoder, model.adapter, llm))
        return None if describer_of(model) else f'transformers has no VLM like this {parts}'
    if (model.word_hints or llm.prompts.labels) and not llm.prompts.keeps_order:
        return "its chat template moves a frame's words away from the frame"
    return None


def _processor_of_base(llm: Any) -> Any:
    """Copies the base's processor, with `model.processor` and the LLM's template as defaults."""
    processor, images = copy(llm.base.processor), llm.base.processor.image_processor
    options = llm.base.frames.options
    processor.image_processor = type(images)(**images.to_dict() | options)
    # Some processors overrule their image processor, and only the tokenizer's settings rank higher.
    overruled = options.keys() & getattr(processor, 'images_kwargs', {}).keys()
    processor.tokenizer.init_kwargs.update({key: options[key] for key in overruled})
    processor.chat_template = llm.prompts.plain_template
    return processor


def _write_parts(folder: Path, model: Any) -> Any:
    """Writes the model, and returns its processor."""
    lm, describe = model.llm.lm.model, describer_of(model)
    assert describe is not None
    make_plain(lm)
    # The chat template writes the BOS token and leading spaces, so the tokenizer must not.
    model.llm.tokenizer.save_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        folder, add_prefix_space=False, add_bos_token=False
    )
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    config, processor, modules, own_marks = describe(model, tokenizer)
    config.text_config.vocab_size = _grow_vocabulary(lm, len(tokenizer))
    config.tie_word_embeddings = (
        lm.get_output_embeddings().weight is lm.get_input_embeddings().weight
    )
    with without_parameters():
        whole = transformers.AutoModelForImageTextToText.from_config(config)
    weights = {
        f'{prefix}.{name}': tensor.to(lm.dtype)
        for prefix, module in {**modules, 'lm_head': lm.get_output_embeddings()}.items()
        for name, tensor in module.state_dict().items()
    }
    whole.load_state_dict(weights, assign=True)
    whole.tie_weights()
    whole.save_pretrained(folder, max_shard_size='5GB')
    has_words = bool(model.word_hints)
    processor.chat_template = as_chat_template(model.llm.prompts, processor, has_words, own_marks)
    return processor


@torch.no_grad()
def _grow_vocabulary(lm: Any, size: int) -> int:
    """Grows the embeddings to at least `size` tokens, and returns the vocabulary's size.

    A new token gets the mean of the others' weights, and so is never the likeliest.
    """
    if (known := lm.get_input_embeddings().num_embeddings) < size:
        lm.resize_token_embeddings(size, mean_resizing=False)
        for layer in (lm.get_input_embeddings(), lm.get_output_embeddings()):
            layer.weight[known:] = layer.weight[:known].mean(dim=0)
    return max(known, size)
