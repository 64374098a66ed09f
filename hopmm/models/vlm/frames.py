"""Runs a base's own processor on one frame at a time, or on the frames that it merges.

The processor never runs on users' text.
"""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from hopmm.errors import UserError, first_line
from hopmm.media.frame import Frame, UnreadFrame
from hopmm.models.families import Family
from hopmm.models.vlm.video import as_video_arguments
from hopmm.structures.sample import FRAME
from hopmm.structures.tokens import to_device

TOKEN_TYPES = ('token_type_ids', 'mm_token_type_ids')
_TEXT_INPUTS = ('input_ids', 'attention_mask', 'labels', *TOKEN_TYPES)
VIDEO_PIXELS = 'pixel_values_videos'
_SIZES_KEPT = 1024
_SHORTEST_SIDE = 32  # pixels; processors refuse less
# A square gets more tokens from a processor that tiles, and fewer from one that goes by pixels.
_UNREAD_SIZES = ((64, 64), (64, 36))
_NOT_OPTIONS = {
    *('return_tensors', 'data_format', 'input_data_format', 'device'),  # set by hopmm
    *('patch_size', 'temporal_patch_size', 'merge_size', 'image_seq_length'),  # fixed by the model
}


class Fit(NamedTuple):
    """How the processor is run on a frame. The default is for a lone image."""

    options: str = '{}'
    """JSON. For an image they go on top of `model.processor`, and None removes one of those."""
    scale: float = 1.0
    """The frame is scaled down by this first."""
    in_clip: bool = False
    """Whether it is one of several images, for a processor that treats those differently."""
    video: str = ''
    """For a frame of a video, the digest of the video processor's settings."""


@dataclass(frozen=True, eq=False)
class FrameLayout:
    """The part of the processor's output that does not depend on a frame's pixels."""

    before: str
    """The text that the processor puts before the first image token."""
    span: list[int]
    """The ids from the first image token to the last: `FRAME`s, and any separators of tiles."""
    after: str
    image_inputs: Mapping[str, Tensor]
    """The processor's outputs for the tower, with NaN for the pixels."""
    patch_grid: Tensor | None
    """See `Family.patch_grid`."""
    video_inputs: Mapping[str, Tensor] | None = None
    """None for an image. A video's first frame has what the whole video's positions follow from."""

    @property
    def image_tokens(self) -> int:
        return self.span.count(FRAME)

    @property
    def is_in_video(self) -> bool:
        return self.video_inputs is not None

    @property
    def position_inputs(self) -> Mapping[str, Tensor]:
        return self.image_inputs if self.video_inputs is None else self.video_inputs

    def inputs_on(self, device: torch.device) -> dict[str, Tensor]:
        return {
            name: to_device(tensor, device)
            if any(tensor.stride())
            else to_device(tensor[(0,) * tensor.ndim], device).expand(tensor.shape)
            for name, tensor in self.image_inputs.items()
        }


@dataclass(frozen=True, eq=False, kw_only=True)
class FittedFrame(Frame):
    """A frame as a base reads it within its clip. It stands for one row of tokens."""

    merged: Sequence[Frame]
    """The frames that share its patches. It has the pixels, time and camera of the last."""
    fit: Fit
    layout: FrameLayout
    processor: 'FrameProcessor'
    """Whose fit it is. A hint may hold the tower of another base."""

    @property
    def digest(self) -> str:
        return self.merged[-1].digest

    @property
    def variant(self) -> tuple:
        return () if self.fit == Fit() else (self.fit, *(f.digest for f in self.merged[:-1]))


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
        self._layouts: dict[tuple, FrameLayout] = {}

    def __repr__(self) -> str:
        """Identifies the settings, in cache keys and in the view that a head was trained on."""
        digest = digest_of_settings(self.processor.image_processor.to_dict() | self.options)
        return f'processor {digest} with the options {self.options}'

    def image_processor(self, **options: Any) -> Any:
        """Returns a copy of the image processor with `model.processor` and `options` built in."""
        own = self.processor.image_processor
        try:
            return type(own)(**own.to_dict() | self.options | options)
        except (TypeError, ValueError) as error:
            raise UserError(f'model.processor={self.options}: {first_line(error)}') from error

    @property
    def frames_merged(self) -> int:
        """How many consecutive frames of a video become one set of patches."""
        return getattr(self.processor.video_processor, 'temporal_patch_size', 1)

    def options_of(self, fit: Fit) -> dict[str, Any]:
        options = ({} if fit.video else self.options) | json.loads(fit.options)
        return {name: value for name, value in options.items() if value is not None}

    def image_inputs(self, frames: Sequence[Frame], fit: Fit) -> dict[str, Tensor]:
        return self._process([self.picture(frame, fit) for frame in frames], fit)[1]

    def layout(self, frame: Frame, fit: Fit) -> FrameLayout:
        return self._layout(self._size_of(frame, fit), fit)

    def picture(self, frame: Frame, fit: Fit) -> Image.Image:
        """Returns what the processor is given. That is a blank, if the frame is not decoded."""
        if isinstance(frame, UnreadFrame):
            return Image.new('RGB', self._size_of(frame, fit))
        return Image.fromarray(frame.pixels).resize(self._size_of(frame, fit))

    def _size_of(self, frame: Frame, fit: Fit) -> tuple[int, int]:
        """Returns (width, height).

        An unread frame gets the size with the fewer tokens, so that no sample is wrongly found too
        long.
        """
        if isinstance(frame, UnreadFrame):
            return min(_UNREAD_SIZES, key=lambda size: len(self._layout(size, fit).span))
        height, width, _ = frame.pixels.shape
        scale = min(max(fit.scale, _SHORTEST_SIDE / min(height, width)), 1)
        return round(width * scale), round(height * scale)

    def _layout(self, size: tuple[int, int], fit: Fit) -> FrameLayout:
        if (layout := self._layouts.get((size, fit))) is not None:
            return layout
        ids, inputs = self._process([Image.new('RGB', size)], fit)
        placeholders = {self.config.image_token_id}
        if fit.video:
            placeholders.add(getattr(self.processor, 'video_token_id', None))
        ids = [FRAME if token in placeholders else token for token in ids]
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
        self._layouts[size, fit] = layout
        return layout

    def _process(
        self, pictures: list[Image.Image], fit: Fit
    ) -> tuple[list[int], dict[str, Tensor]]:
        """Returns the token ids and the tower's inputs.

        An image in a clip is processed with a copy, so that the processor sees several.
        """
        copies = 2 if fit.in_clip else 1
        outputs = self._call(pictures, copies, fit)
        (ids,) = outputs['input_ids'].tolist()
        inputs = {
            name: (value[:1] if fit.in_clip else value).to(_plain_dtype(value))
            for name, value in outputs.items()
            if isinstance(value, Tensor) and name not in _TEXT_INPUTS
        }
        if 'video_grid_thw' in inputs:  # such a tower runs merged frames just as it runs an image
            inputs = {
                'pixel_values': inputs[VIDEO_PIXELS],
                'image_grid_thw': inputs['video_grid_thw'],
            }
        return ids[: len(ids) // copies], inputs

    def _call(self, pictures: list[Image.Image], copies: int, fit: Fit) -> Mapping[str, Any]:
        media = {'images': [pictures * copies], 'text': [self.processor.image_token * copies]}
        if fit.video:
            padded = pictures + pictures[-1:] * (self.frames_merged - len(pictures))
            media = {'videos': [padded], 'text': [self.processor.video_token]}
            media |= as_video_arguments(range(len(padded)))
        try:
            return self.processor(
                **media, add_special_tokens=False, return_tensors='pt', **self.options_of(fit)
            )
        except Exception as error:  # its validators raise huggingface_hub's own errors
            width, height = pictures[0].size
            given = f' with model.processor={self.options}' if self.options else ''
            raise UserError(
                f"the base's processor refuses a frame of {width} x {height} pixels{given}: "
                f'{" ".join(str(error).split()) or first_line(error)}'
            ) from error


@dataclass(frozen=True)
class Processed:
    """The rendering of a frame by the base's processor."""

    fitted: Callable[[Frame], FittedFrame]

    def __call__(self, frame: Frame) -> dict[str, np.ndarray]:
        own = self.fitted(frame)
        inputs = own.processor.image_inputs(own.merged, own.fit)
        return {name: tensor.contiguous().numpy() for name, tensor in inputs.items()}


def digest_of_settings(settings: Mapping[str, Any]) -> str:
    own = {name: value for name, value in settings.items() if name != 'processor_class'}
    return hashlib.sha256(json.dumps(own, sort_keys=True, default=str).encode()).hexdigest()[:16]


def _plain_dtype(tensor: Tensor) -> torch.dtype:
    """Returns fp32 for floats, since workers pass pictures as NumPy arrays, which lack bf16."""
    return torch.float32 if tensor.is_floating_point() else tensor.dtype


def _stand_in(name: str, tensor: Tensor) -> Tensor:
    """Replaces pixels with NaN. Constant tensors are expanded from one value, to save memory."""
    first = tensor[(0,) * tensor.ndim].clone()
    if 'pixel_values' in name:
        return torch.full_like(first, torch.nan).expand(tensor.shape)
    return first.expand(tensor.shape) if tensor.eq(first).all() else tensor
