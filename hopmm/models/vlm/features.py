"""A base's image features, between the forms that transformers and hopmm hold them in."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPooling

from hopmm.models.vlm.frames import FrameLayout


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


def _flatten(features: Tensor | Sequence[Tensor]) -> Tensor:
    pieces = [features] if isinstance(features, Tensor) else features
    return torch.cat([piece.flatten(0, -2) for piece in pieces])
