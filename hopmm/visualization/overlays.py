"""From maps over the encoder's view to pictures of the original frame's size."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from hopmm.structures import Finding
from hopmm.structures.view import cells_in

Box = tuple[float, float, float, float]
WHOLE: Box = (0, 0, 1, 1)
_GREY = 0.5  # of a masked token


def on_frame(
    values: np.ndarray, content: Box, size: tuple[int, int], smooth: bool = False
) -> np.ndarray:
    """Cuts the padding from a (height, width, ...) map, and scales the rest to (width, height)."""
    if values.ndim == 3:
        planes = np.moveaxis(values, -1, 0)
        return np.dstack([on_frame(plane, content, size, smooth) for plane in planes])
    left, top, right, bottom = np.clip(content, 0, 1) * np.tile(values.shape[::-1], 2)
    method = Image.Resampling.BILINEAR if smooth else Image.Resampling.NEAREST
    plane = Image.fromarray(values.astype(np.float32))
    return np.asarray(plane.resize(size, method, (left, top, right, bottom)))


def principal_colours(tokens: np.ndarray, content: Box) -> np.ndarray:
    """Each token's first three principal components as RGB from 0 to 1, fitted without padding."""
    is_real = np.isfinite(tokens).all(axis=-1)
    if not (inside := cells_in(content, tokens.shape) & is_real).any():
        return np.full((*inside.shape, 3), _GREY)
    # At unit length, or a ViT's few long tokens would take all three components.
    tokens = tokens / np.linalg.norm(tokens, axis=-1, keepdims=True).clip(1e-9)
    centred = tokens - tokens[inside].mean(axis=0)
    axes = np.linalg.svd(centred[inside], full_matrices=False)[2][:3]
    axes *= np.where(axes.sum(axis=1, keepdims=True) < 0, -1, 1)  # SVD leaves their signs open
    components = np.pad(centred @ axes.T, ((0, 0), (0, 0), (0, 3 - len(axes))))
    low, high = np.percentile(components[inside], [2, 98], axis=0)
    colours = np.clip((components - low) / np.maximum(high - low, 1e-9), 0, 1)
    return np.where(is_real[..., None], colours, _GREY)


def owners_of_pixels(regions: Sequence[Finding], size: tuple[int, int]) -> np.ndarray:
    """For each pixel, the index of the most confident mask that covers it, or -1."""
    owners, best = np.full(size[::-1], -1), np.zeros(size[::-1])
    for index, region in enumerate(regions):
        if region.mask is not None:
            mask = on_frame(region.mask, WHOLE, size, smooth=True)
            wins = (mask > 0.5) & (mask * region.score > best)
            owners[wins], best[wins] = index, mask[wins] * region.score
    return owners
