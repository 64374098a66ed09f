"""Estimates the peak memory of one process, in bytes."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from hopmm.analysis.hollow import ProductCounter
from hopmm.models import Backbone, VLMEncoder
from hopmm.models.token_source import FRAMES_AT_ONCE
from hopmm.models.vlm.tower import Tower
from hopmm.structures import Sample

_GAPS = 0.25  # allocator fragmentation, measured for glibc but not for CUDA
_NF4_BYTES = 0.5 + 4 / 64  # a weight, and its share of a block's scale


@torch.no_grad()
def estimate_memory(
    model: Any,
    sample: Sample,
    rows: int,
    processes: int,
    is_sharded: bool,
    precision: str,
    on_gpu: bool = True,
    stage: str = 'train',
    max_tokens: int | None = None,
) -> dict[str, float]:
    """Estimates the bytes by category, for a batch of `rows` samples that are as long as `sample`.

    `model` must be hollow. The stages `train` and `val` hold AdamW's state, and `test` does not.
    With `max_tokens`, the batch has only that many tokens, but still all its answers' logits.
    """
    size = 2 if precision == 'bf16' else 4
    trainable = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    # A weight, its gradient and two moments, all in fp32.
    states = 16 * trainable / (processes if is_sharded else 1)
    if is_sharded:
        layers = [
            sum(w.numel() for w in x.parameters() if w.requires_grad) for x in model.llm.layers
        ]
        # The parts outside the LLM's layers stay gathered, with their gradients and a reduction
        # buffer. Two layers are gathered at a time, and one of them has gradients and a buffer too.
        copies = 12 * (trainable - sum(layers)) + (2 * size + 8) * max(layers)
    else:
        casts = precision == 'bf16'  # autocast keeps its bf16 copies until the pass ends
        copies = 2 * trainable * casts + 4 * trainable * (processes > 1)  # and DDP has its buckets
    if stage == 'test':
        in_llm = sum(w.numel() for w in model.llm.parameters() if w.requires_grad)
        states, copies = size * in_llm + 4 * (trainable - in_llm), 0
    with ProductCounter() as counter:
        visual, hints = model.compute_tokens([sample]) if sample.frames else (None, {})
        prompt = model.measure(sample, stage == 'train', {})
    # The frozen towers' activations are freed before the LLM runs.
    teachers = 4 * size * counter.largest_output * (FRAMES_AT_ONCE if on_gpu else 1)
    fused = {name: hints[name] for name in hints if name in model.fused_hints}
    per_row = _fusion_bytes(visual, fused, model.llm.width, size) if visual else 0
    length, logits = len(prompt.ids) + len(prompt.answer), 0
    sequences = min(rows, max((max_tokens or math.inf) / length, 1))
    if stage == 'train':
        vocabulary = model.llm.lm.model.config.get_text_config().vocab_size
        logits = min(rows * len(prompt.answer), round(sequences * length)) * vocabulary * 3 * 4
        per_row += _tower_bytes(model.encoder, visual, size) if visual else 0
        per_row += length * _training_bytes(model.llm, size)
    else:
        per_row += _answering_bytes(model, len(prompt.ids), size, is_padded=rows > 1)
    parts = {
        'frozen weights': _frozen_bytes(model, size),
        'trainable weights, gradients, AdamW': states,
        'working copies of those': copies,
        'activations': max(sequences * per_row + logits, teachers),
    }
    return {**parts, 'gaps that the allocator leaves': _GAPS * sum(parts.values())}


def _frozen_bytes(model: Any, size: int) -> float:
    packed = {w for w in model.llm.layers.parameters() if w.ndim == 2 and model.llm.quantize}
    llm = list(model.llm.parameters())
    towers = (
        part for part in model.modules() if isinstance(part, Backbone) and part is not model.llm.lm
    )
    narrow = {x.weight for tower in towers for x in tower.modules() if type(x) is torch.nn.Linear}
    if model.llm.lora is not None or not any(weight.requires_grad for weight in llm):
        narrow.update(llm)
    return sum(
        w.numel() * (_NF4_BYTES if w in packed else size if w in narrow else 4)
        for w in model.parameters()
        if not w.requires_grad
    )


def _fusion_bytes(visual: Any, hints: Mapping[str, Any], text_width: int, size: int) -> float:
    """Estimates the activations of the fusion and the adapter.

    Each token is kept as an input, concatenated, and as a key and a value. Each patch is also kept
    as a query and as its outputs.
    """
    frames, patches, width = visual.values.shape
    keys = patches + sum(hint.values.shape[1] for hint in hints.values()) if hints else 0
    return frames * size * (width * (5 * keys + 5 * patches) + 2 * text_width * patches)


def _tower_bytes(encoder: Any, visual: Any, size: int) -> float:
    """Estimates the activations that a base's vision tower saves for backward, if it trains."""
    if not isinstance(encoder, VLMEncoder) or encoder.has_frozen_half:
        return 0
    tower = Tower.of(encoder.tower.model)
    block, count = tower.width * (4 * 4 + 14 * size), len(tower.blocks)
    kept = count * 4 * tower.width + 2 * block if encoder.recompute else count * block
    return visual.mask.numel() * kept


def _training_bytes(llm: Any, size: int) -> float:
    """Estimates the activations that a Llama-like LLM saves for backward, for one token."""
    count, layer = len(llm.layers), _layer_bytes(llm, size)
    return count * 4 * llm.width + 2 * layer if llm.recompute else (count + 1) * layer


def _answering_bytes(model: Any, length: int, size: int, is_padded: bool) -> float:
    """Estimates one row's KV cache, a layer's activations in the prefill, and the mask."""
    llm, layers = model.llm, model.llm.layers.named_modules()
    widths = [each.out_features for name, each in layers if name.endswith(('.k_proj', '.v_proj'))]
    cache = (
        (length + model.max_new_tokens) * size * sum(widths or [2 * llm.width] * len(llm.layers))
    )
    mask = length**2 * (1 + size) * is_padded  # as booleans, and then as a bias
    return cache + length * _layer_bytes(llm, size) + mask


def _layer_bytes(llm: Any, size: int) -> float:
    """Estimates one token's activations in one layer."""
    config, width = llm.lm.model.config.get_text_config(), llm.width
    inner = getattr(config, 'intermediate_size', None) or 4 * width
    norms = 4 * 4 * width
    layer = norms + size * (width * (9 if size == 2 else 6) + 4 * inner)
    if llm.lora is not None:  # each of seven adapters keeps its input
        layer += size * (6 * width + inner)
    return layer
