"""Boxes and masks over a frame. They are named in a legend below it, where no text hides them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.patches import Patch, Rectangle
from PIL import Image

from hopmm.structures import Finding
from hopmm.visualization.figures import plain
from hopmm.visualization.overlays import owners_of_pixels

_CONFIDENT = 0.3  # a less confident box is drawn thin and white, and is not named
_Colour = tuple[float, float, float, float]


def label_colours(regions: Iterable[Finding]) -> dict[str, _Colour]:
    """The most confident classes get tab20's ten strong colours, and the next its pale ones."""
    labels = dict.fromkeys(region.label for region in sorted(regions, key=lambda r: -r.score))
    return {label: colormaps['tab20'](2 * n % 20 + n // 10 % 2) for n, label in enumerate(labels)}


def draw_regions(
    picture: Image.Image, regions: Sequence[Finding], colours: Mapping[str, _Colour], axes: Axes
) -> None:
    axes.imshow(picture)
    axes.set_axis_off()
    owners = owners_of_pixels(regions, picture.size)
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


def _entry(label: str, scores: Sequence[float]) -> str:
    count = f' ({len(scores)})' if len(scores) > 1 else ''
    return plain(f'{label}{count} {max(scores):.2f}')
