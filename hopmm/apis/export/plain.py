"""Writes a plain VLM that `AutoModelForImageTextToText` opens, and checks it with that alone."""

import json
from collections.abc import Sequence
from copy import copy
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from hopmm.apis.export.architectures import as_chat_template, describer_of
from hopmm.apis.export.card import write_card
from hopmm.apis.export.drafts import check_logits, written_draft
from hopmm.apis.export.native import save_base
from hopmm.errors import UserError
from hopmm.media import VideoSampling
from hopmm.models.hop import HoP
from hopmm.models.llms import FRAME, Prompt
from hopmm.models.llms.memory_saving import make_plain
from hopmm.models.messages import Messages, chat_messages
from hopmm.models.pretrained.modules import without_parameters
from hopmm.models.remote.llm import RemoteLLM, why_not_remote
from hopmm.models.runtime.precision import Bf16Autocast
from hopmm.models.vlm.llm import VLMLanguageModel
from hopmm.models.vlm.marker import Marker
from hopmm.readers.leakage import write_hashes
from hopmm.structures import Frame, Sample
from hopmm.utils.compat.transformers_building import quiet_transformers
from hopmm.utils.compat.transformers_versions import IS_VERSION_4, UPGRADE

_TOLERANCE = {'fp32': 1e-2, 'bf16': 5e-2}  # a processor's resizing may round a pixel differently
_LARGE_FRAME = (2160, 3840, 3)
_REMEDY = 'export it without --format (see docs/deploy.md)'


def write_plain_checked(
    held: list,
    out: Path,
    samples: Sequence[Sample],
    device: str,
    dtype: str,
    source: str,
    trained_on: set[int],
) -> float:
    """Writes a plain VLM, and returns the largest relative difference of its logits.

    The model is popped from the one-item list `held`, so that it is freed before its copy loads.
    `source` is for the model card. See `write_card`.
    """

    def write(folder: Path) -> None:
        write_plain(folder, held[0])
        write_hashes(folder, trained_on)
        write_card(folder, held.pop(), out, source)

    check_plain(held[0])
    cases = [(chat_messages(held[0], each), *_run(held[0], each)) for each in samples]
    with written_draft(out, write) as draft:
        with quiet_transformers():
            processor = transformers.AutoProcessor.from_pretrained(draft)
            model = transformers.AutoModelForImageTextToText.from_pretrained(draft).to(device)
        if dtype == 'bf16':
            Bf16Autocast(model, torch.device(device))
        differences = []
        for messages, prompt, expected in cases:
            inputs = _process(processor, messages)
            if not _is_the_prompt(inputs['input_ids'][0].tolist(), prompt):
                raise UserError(
                    f"{out} was not written: transformers' processor gives other tokens than "
                    f'hopmm; {_REMEDY}'
                )
            logits = _answer_logits(model, inputs, prompt.answer)[:, : expected.shape[1]]
            differences.append(check_logits(out, logits, expected, _TOLERANCE[dtype], _REMEDY))
        return max(differences)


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
            processor = _processor_of_base(llm, model.video)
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


def _run(model: Any, sample: Sample) -> tuple[Prompt, Tensor]:
    """Returns hopmm's prompt with the sample's answer, and the `(T, V)` logits of that answer."""
    llm, visual = model.llm, model.embed_frames([sample])
    (asking,) = llm.full_prompts([sample], visual, with_answer=False)
    answer = llm.encode(sample, with_answer=True).answer
    with model.autocast():
        first, state = llm.prefill([sample], visual, len(answer))
        rest = [llm.step(state, torch.tensor([each], device=first.device)) for each in answer[:-1]]
    return Prompt(asking.ids, answer), torch.cat([first, *rest]).float()


@quiet_transformers()
def _process(processor: Any, messages: Messages) -> Any:
    options = dict(tokenize=True, return_dict=True, return_tensors='pt')
    return processor.apply_chat_template(
        messages, add_generation_prompt=True, processor_kwargs=messages.processor_kwargs, **options
    )


def _is_the_prompt(ids: list[int], prompt: Prompt) -> bool:
    """Whether `ids` match the prompt.

    A `FRAME` position holds an image token or a hint's text, so any id may stand there. The
    comparison of the logits covers those positions.
    """
    pairs = zip(prompt.ids, ids, strict=True)
    return len(ids) == len(prompt.ids) and all(own in (FRAME, other) for own, other in pairs)


@quiet_transformers()
def _answer_logits(model: Any, inputs: Any, answer: list[int]) -> Tensor:
    ids = torch.tensor([answer[:-1]])
    tails = {name: torch.zeros_like(ids) for name in inputs if name.endswith('token_type_ids')}
    tails |= {'input_ids': ids, 'attention_mask': torch.ones_like(ids)}
    inputs.update({name: torch.cat([inputs[name], tail], dim=1) for name, tail in tails.items()})
    return model(**inputs.to(model.device, dtype=model.dtype)).logits[0, -len(answer) :].float()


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


def _processor_of_base(llm: Any, sampling: VideoSampling) -> Any:
    """Copies the base's processor, with hopmm's resolution and the LLM's template as defaults."""
    processor, clips = copy(llm.base.processor), llm.base.clips
    within_budget = json.loads(clips.fitted(Frame(np.zeros(_LARGE_FRAME, np.uint8))).fit.options)
    processor.image_processor = clips.frames.image_processor(**within_budget)
    options = clips.frames.options | within_budget
    if clips.video_input and clips.has_video:
        own, frames = processor.video_processor, sampling.fixed_count or sampling.max_frames
        processor.video_processor = type(own)(**own.to_dict() | clips.video_options(frames))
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
