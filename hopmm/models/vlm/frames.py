"""Runs a base's own processor on one frame at a time, and says what travels with its tokens.

The processor never runs on users' text.
"""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPooling

from hopmm.errors import UserError, first_line
from hopmm.media.frame import Frame, UnreadFrame
from hopmm.models.families import Family
from hopmm.structures import View
from hopmm.structures.sample import FRAME
from hopmm.structures.tokens import to_device

TOKEN_TYPES = ('token_type_ids', 'mm_token_type_ids')
_TEXT_INPUTS = ('input_ids', 'attention_mask', 'labels', *TOKEN_TYPES)
_SIZES_KEPT = 1024
# A square gets more tokens from a processor that tiles, and fewer from one that goes by pixels.
_UNREAD_SIZES = ((64, 64), (36, 64))
_NOT_OPTIONS = {
    *('return_tensors', 'data_format', 'input_data_format', 'device'),  # set by hopmm
    *('patch_size', 'temporal_patch_size', 'merge_size', 'image_seq_length'),  # fixed by the model
}


@dataclass(frozen=True, eq=False)
class FrameLayout:
    """The part of the processor's output that depends only on a frame's size."""

    before: str
    """The text that the processor puts before the first image token."""
    span: list[int]
    """The ids from the first image token to the last: `FRAME`s, and any separators of tiles."""
    after: str
    image_inputs: Mapping[str, Tensor]
    """The processor's outputs for the tower, with NaN for the pixels."""
    patch_grid: Tensor | None
    """See `Family.patch_grid`."""

    @property
    def image_tokens(self) -> int:
        return self.span.count(FRAME)

    def inputs_on(self, device: torch.device) -> dict[str, Tensor]:
        return {
            name: to_device(tensor, device)
            if any(tensor.stride())
            else to_device(tensor[(0,) * tensor.ndim], device).expand(tensor.shape)
            for name, tensor in self.image_inputs.items()
        }


class FrameProcessor:
    """Wraps a base's processor. It holds no weights, so it also runs in dataloader workers."""

    def __init__(self, processor: Any, config: Any, family: Family, options: Mapping) -> None:
        if not isinstance(options, Mapping):
            raise UserError(f'model.processor must be a dict, not {options!r}')
        self.processor, self.config, self.family = processor, config, family
        # The round trip through JSON gives plain dicts, which transformers needs.
        self.options = json.loads(json.dumps(options, sort_keys=True))
        taken = processor.image_processor.valid_kwargs.__annotations__.keys() - _NOT_OPTIONS
        if unknown := sorted(self.options.keys() - taken):
            raise UserError(
                f'model.processor.{unknown[0]}: {type(processor.image_processor).__name__} takes '
                f'no such key, only {", ".join(sorted(taken))}'
            )
        self._layouts: dict[tuple[int, int, bool], FrameLayout] = {}

    def __repr__(self) -> str:
        """Identifies the settings, in cache keys and in the view that a head was trained on."""
        settings = self.processor.image_processor.to_dict() | self.options
        settings.pop('processor_class', None)
        digest = hashlib.sha256(json.dumps(settings, sort_keys=True, default=str).encode())
        return f'processor {digest.hexdigest()[:16]} with the options {self.options}'

    def is_in_clip(self, clip_length: int) -> bool:
        """Whether a frame is processed as one of several."""
        return clip_length > 1 and self.family.tiles_lone_frames_only

    def image_inputs(self, frame: Frame, in_clip: bool) -> dict[str, Tensor]:
        return self._process(self._pixels_of(frame, in_clip), in_clip)[1]

    def layout(self, frame: Frame, clip_length: int = 1) -> FrameLayout:
        in_clip = self.is_in_clip(clip_length)
        height, width, _ = self._pixels_of(frame, in_clip).shape
        return self._layout(height, width, in_clip)

    def _pixels_of(self, frame: Frame, in_clip: bool) -> np.ndarray:
        """Returns the frame's pixels, or a blank for a frame that has not been decoded.

        The blank has the size with the fewer tokens, so that no sample is wrongly found too long.
        """
        if not isinstance(frame, UnreadFrame):
            return frame.pixels
        size = min(
            _UNREAD_SIZES, key=lambda size: len(self._layout(size[0], size[1], in_clip).span)
        )
        return np.zeros((*size, 3), np.uint8)

    def _layout(self, height: int, width: int, in_clip: bool) -> FrameLayout:
        if (layout := self._layouts.get((height, width, in_clip))) is not None:
            return layout
        ids, inputs = self._process(np.zeros((height, width, 3), np.uint8), in_clip)
        ids = [FRAME if token == self.config.image_token_id else token for token in ids]
        if FRAME not in ids:
            raise UserError(
                f"the base's processor gives a frame no token {self.config.image_token_id}, which "
                "is its config's image_token_id"
            )
        first, end = ids.index(FRAME), len(ids) - ids[::-1].index(FRAME)
        before, after = (
            self.processor.tokenizer.decode(text, clean_up_tokenization_spaces=False)
            for text in (ids[:first], ids[end:])
        )
        grid = self.family.patch_grid(inputs, self.config)
        stand_ins = {name: _stand_in(name, tensor) for name, tensor in inputs.items()}
        layout = FrameLayout(before, ids[first:end], after, stand_ins, grid)
        if len(self._layouts) >= _SIZES_KEPT:
            self._layouts.clear()
        self._layouts[height, width, in_clip] = layout
        return layout

    def _process(self, pixels: np.ndarray, in_clip: bool) -> tuple[list[int], dict[str, Tensor]]:
        """Returns a frame's token ids and image inputs.

        A frame of a clip is processed with a copy, so that the processor sees several frames.
        """
        copies = 2 if in_clip else 1
        outputs = self._call(pixels, copies)
        (ids,) = outputs['input_ids'].tolist()
        inputs = {
            name: (value[:1] if in_clip else value).to(_plain_dtype(value))
            for name, value in outputs.items()
            if isinstance(value, Tensor) and name not in _TEXT_INPUTS
        }
        return ids[: len(ids) // copies], inputs

    def _call(self, pixels: np.ndarray, copies: int) -> Mapping[str, Any]:
        try:
            with torch.device('cpu'):  # also while a model is built on the meta device
                return self.processor(
                    images=[[Image.fromarray(pixels)] * copies],
                    text=[self.processor.image_token * copies],
                    add_special_tokens=False,
                    return_tensors='pt',
                    **self.options,
                )
        except Exception as error:  # its validators raise huggingface_hub's own errors
            height, width = pixels.shape[:2]
            given = f' with model.processor={self.options}' if self.options else ''
            raise UserError(
                f"the base's processor refuses a frame of {width} x {height} pixels{given}: "
                f'{" ".join(str(error).split()) or first_line(error)}'
            ) from error


@dataclass(frozen=True)
class Processed:
    """The rendering of a frame by the base's processor."""

    frames: FrameProcessor
    in_clip: bool

    def __call__(self, frame: Frame) -> dict[str, np.ndarray]:
        inputs = self.frames.image_inputs(frame, self.in_clip)
        return {name: tensor.contiguous().numpy() for name, tensor in inputs.items()}


@dataclass(frozen=True)
class ProcessorView(View):
    """A view of the whole frame at its patch grid's size, or without a grid a `size` square."""

    frames: FrameProcessor
    follows_frame_size = True

    def shape(self, frame: Frame) -> tuple[int, int]:
        if (grid := self.frames.layout(frame).patch_grid) is None:
            return super().shape(frame)
        return grid.shape[0] * self.patch_size, grid.shape[1] * self.patch_size


class Form(NamedTuple):
    """The shape in which a model returns its image features, and its `forward` expects them."""

    is_list: bool
    """Whether there is a tensor for each image, or one for all."""
    tile_length: int
    """T if the features are `(tiles, T, D)`, and 0 if they are `(N, D)`."""


@dataclass(frozen=True)
class FrameDetails:
    """One row of `Tokens.details`."""

    layout: FrameLayout
    order: Tensor | None = None
    """`(N,)` on the host: for each of the encoder's tokens, its index in the tower's own order."""
    scale: Tensor | None = None
    """`(N, D)`: what the encoder has divided the patches by."""
    form: Form | None = None
    """The form of the image features, which is known once the projector has run."""
    words: str = ''
    """What hints in words say about the frame."""


def flatten_features(output: Any) -> tuple[Tensor, Tensor | None, Form]:
    """Flattens the output of `get_image_features`.

    Returns the `(N, D)` tokens, any `(N, L, D)` DeepStack features, and their original form.
    """
    pooled = output.pooler_output
    first = pooled if isinstance(pooled, Tensor) else pooled[0]
    form = Form(first is not pooled, first.shape[1] if first.ndim == 3 else 0)
    layers = [_flatten(layer) for layer in getattr(output, 'deepstack_features', None) or ()]
    return _flatten(pooled), torch.stack(layers, dim=1) if layers else None, form


def as_encoder_output(
    tokens: Sequence[Tensor], deepstack: Sequence[Tensor] | None, forms: Sequence[Form]
) -> Any:
    """The reverse of `flatten_features`, for several frames."""

    def shaped(frames: Sequence[Tensor]) -> Any:
        pieces = [
            frame.unflatten(0, (-1, form.tile_length)) if form.tile_length else frame
            for frame, form in zip(frames, forms, strict=True)
        ]
        return pieces if forms[0].is_list else torch.cat(pieces)

    output = BaseModelOutputWithPooling(pooler_output=shaped(tokens))
    if deepstack is not None:
        by_layer = zip(*(frame.unbind(1) for frame in deepstack), strict=True)
        output.deepstack_features = list(map(shaped, by_layer))
    return output


def _plain_dtype(tensor: Tensor) -> torch.dtype:
    """Returns fp32 for floats, since workers pass pictures as NumPy arrays, which lack bf16."""
    return torch.float32 if tensor.is_floating_point() else tensor.dtype


def _stand_in(name: str, tensor: Tensor) -> Tensor:
    """Replaces pixels with NaN. Constant tensors are expanded from one value, to save memory."""
    first = tensor[(0,) * tensor.ndim].clone()
    if name.endswith('pixel_values'):
        return torch.full_like(first, torch.nan).expand(tensor.shape)
    return first.expand(tensor.shape) if tensor.eq(first).all() else tensor


def _flatten(features: Tensor | Sequence[Tensor]) -> Tensor:
    pieces = [features] if isinstance(features, Tensor) else features
    return torch.cat([piece.flatten(0, -2) for piece in pieces])
