"""Maps over the encoder's view, boxes and masks, laid over the original frame."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.patches import Patch, Rectangle
from PIL import Image

from hopmm.structures import Finding
from hopmm.structures.view import cells_in
from hopmm.visualization.pictures import plain

Box = tuple[float, float, float, float]

_WHOLE: Box = (0, 0, 1, 1)
_GREY = 0.5  # of a masked token
_CONFIDENT = 0.3  # a less confident box is drawn thin and white, and is not named
_Colour = tuple[float, float, float, float]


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


def label_colours(regions: Iterable[Finding]) -> dict[str, _Colour]:
    """The most confident classes get tab20's ten strong colours, and the next its pale ones."""
    labels = dict.fromkeys(region.label for region in sorted(regions, key=lambda r: -r.score))
    return {label: colormaps['tab20'](2 * n % 20 + n // 10 % 2) for n, label in enumerate(labels)}


def draw_regions(
    picture: Image.Image, regions: Sequence[Finding], colours: Mapping[str, _Colour], axes: Axes
) -> None:
    axes.imshow(picture)
    axes.set_axis_off()
    owners = _owners_of_pixels(regions, picture.size)
    fills = np.array([colours[region.label] for region in regions])[owners]
    axes.imshow(fills * np.where(owners[..., None] < 0, 0, [1, 1, 1, 0.6]))

    scores, faint = defaultdict(list), 0
    for index, region in enumerate(regions):
        is_confident = region.score >= _CONFIDENT or index == 0
        is_named = index in owners or (is_confident and region.box is not None)
        if is_named:
            scores[region.label].append(region.score)
        if region.box is not None:
            faint += not is_named
            x, y, right, bottom = np.clip(region.box, 0, 1) * np.tile(picture.size, 2) - 0.5
            colour, width = (colours[region.label], 1.8) if is_named else ('white', 0.4)
            style: dict = dict(fill=False, color=colour, linewidth=width, zorder=2 + region.score)
            axes.add_patch(Rectangle((x, y), right - x, bottom - y, **style))

    entries = [
        Patch(color=colours[label], label=_entry(label, each)) for label, each in scores.items()
    ]
    if faint:
        entries.append(Patch(fill=False, color='grey', label=f'{faint} under {_CONFIDENT}'))
    if entries:
        below: dict = dict(loc='upper left', bbox_to_anchor=(0, 0), borderaxespad=0.2)
        axes.legend(handles=entries, ncols=2, handlelength=1, frameon=False, **below)


def _owners_of_pixels(regions: Sequence[Finding], size: tuple[int, int]) -> np.ndarray:
    """For each pixel, the index of the most confident mask that covers it, or -1."""
    owners, best = np.full(size[::-1], -1), np.zeros(size[::-1])
    for index, region in enumerate(regions):
        if region.mask is not None:
            mask = on_frame(region.mask, _WHOLE, size, smooth=True)
            wins = (mask > 0.5) & (mask * region.score > best)
            owners[wins], best[wins] = index, mask[wins] * region.score
    return owners


def _entry(label: str, scores: Sequence[float]) -> str:
    count = f' ({len(scores)})' if len(scores) > 1 else ''
    return plain(f'{label}{count} {max(scores):.2f}')
