"""Runs a base's whole model on token ids and image features, as its own `generate` does.

Running only its language model on embeddings would lose DeepStack features, bidirectional
attention within an image, and per-layer embeddings.
"""

import inspect
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from hopmm.models.llms.packing import PADDING
from hopmm.models.llms.passes import Passes, Spliced
from hopmm.models.vlm.features import FrameDetails, as_encoder_output
from hopmm.models.vlm.frames import TOKEN_TYPES
from hopmm.models.vlm.tower import feature_method
from hopmm.structures import Tokens
from hopmm.structures.prompt import FRAME
from hopmm.structures.transfer import mirrored, on_host, select_masked

APPENDED = 'appended_tokens'
"""The input key for the indices and embeddings of the tokens that a fusion has appended."""


@dataclass(frozen=True)
class VLMPasses(Passes):
    def splice(self, ids: Tensor, visual: Tokens) -> Spliced:
        model, is_real = self.lm.model, on_host(visual.mask)
        rows = is_real.any(dim=1).nonzero()[:, 0].tolist()
        frames: list[FrameDetails] = [(visual.details or ())[row] for row in rows]
        counts = [frame.layout.image_tokens for frame in frames]
        from_projector = torch.zeros_like(is_real)  # (F, T)
        for row, count in zip(rows, counts, strict=True):
            from_projector[row, :count] = True
        is_frame, mask = ids == FRAME, ids != PADDING  # (B, T)
        is_image = is_frame.masked_scatter(is_frame, from_projector[is_real])
        ids = self._filled(ids).masked_fill(is_image, model.config.image_token_id)

        inputs = self.text_inputs(self._to_device(ids))
        taken = _arguments(type(model).forward)
        inputs |= {name: self._to_device(is_image.long()) for name in TOKEN_TYPES if name in taken}
        if frames:
            tokens = [visual.values[row, :count] for row, count in zip(rows, counts, strict=True)]
            deepstack = None
            if visual.side is not None:
                deepstack = [visual.side[row, :n] for row, n in zip(rows, counts, strict=True)]
            forms = [frame.form for frame in frames if frame.form]
            inputs['mm_encoder_outputs'] = {'image': as_encoder_output(tokens, deepstack, forms)}
            unread = taken - _arguments(feature_method(model).__func__)
            inputs |= {k: self._to_device(v) for k, v in _image_inputs(frames, unread).items()}
        # Keep this even if it is empty: a batch without frames must give each part a gradient.
        appended = select_masked(visual.values, is_real & ~from_projector)
        if visual.side is not None and not frames:
            appended = appended + visual.side[:0].sum()
        if len(appended) or appended.requires_grad:
            indices = self._to_device((is_frame & ~is_image).nonzero()).unbind(1)
            inputs[APPENDED] = indices, appended
        positions = self._positions(ids, mask, is_image, frames)
        return Spliced(inputs, mirrored(mask, model.device), self._to_device(positions))

    def text_inputs(self, ids: Tensor) -> dict[str, Any]:
        return {'input_ids': ids}

    def _positions(
        self, ids: Tensor, mask: Tensor, is_image: Tensor, frames: Sequence[FrameDetails]
    ) -> Tensor:
        """Returns `(B, T)` position ids, or `(3, B, T)` for a model with multimodal RoPE."""
        rope_index = getattr(self.lm.model.base_model, 'get_rope_index', None)
        if rope_index is None:
            return (mask.cumsum(1) - 1).clamp(min=0)
        taken = _arguments(rope_index.__func__)
        inputs = _image_inputs(frames, taken)
        inputs |= {name: is_image.long() for name in TOKEN_TYPES if name in taken}
        return rope_index(input_ids=ids, attention_mask=mask.long(), **inputs)[0]

    def _call(self, inputs: dict[str, Any], mask: Tensor | None, positions: Tensor) -> Any:
        inputs = dict(inputs)
        with ExitStack() as hooks:
            if APPENDED in inputs:
                indices, values = inputs.pop(APPENDED)
                hook = self.lm.model.get_input_embeddings().register_forward_hook(
                    lambda _, __, output: output.index_put(indices, values.to(output.dtype))
                )
                hooks.enter_context(hook)
            return super()._call(inputs, mask, positions)


@cache
def _arguments(function: Callable) -> frozenset[str]:
    return frozenset(inspect.signature(function).parameters)


def _image_inputs(frames: Sequence[FrameDetails], names: frozenset[str]) -> dict[str, Tensor]:
    """Concatenates the processor's outputs over the frames, for the keys in `names`."""
    rows = [frame.layout.image_inputs for frame in frames]
    return {n: torch.cat([row[n] for row in rows]) for n in rows[0] if n in names} if rows else {}
