"""The paper's pictures, for one frame of an `Explanation`."""

import textwrap
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import PercentFormatter
from PIL import Image

from hopmm.analysis.attention import VISUAL
from hopmm.analysis.explanation import Explanation, FrameExplanation
from hopmm.structures import Region
from hopmm.structures.view import cells_in
from hopmm.visualization.figures import plain
from hopmm.visualization.frames import label_of
from hopmm.visualization.overlays import on_frame, owners_of_pixels, principal_colours

_COLUMNS, _INCHES, _SIDE = 3, 4.2, 640
_CONFIDENT = 0.3  # a less confident region is drawn faintly, and not named
_Panel = tuple[str, Callable[[Axes], object]]


def draw_explanation(explanation: Explanation, frame: int = 0) -> Figure:
    shown = explanation.frames[frame]
    picture = Image.fromarray(shown.frame.pixels)
    picture.thumbnail((_SIDE, _SIDE))
    panels = list(_panels(shown, picture))
    rows = -(-len(panels) // _COLUMNS)
    height = _INCHES * np.clip(picture.height / picture.width, 0.5, 1.2) + 0.4
    figure = Figure((_COLUMNS * _INCHES, rows * height + 0.8), layout='constrained')
    lines = [_shortened(explanation.question)]
    lines += [f'{name.capitalize()}: {_shortened(a)}' for name, a in explanation.answers.items()]
    figure.suptitle(plain('\n'.join(lines)), x=0.005, ha='left', fontsize=11)
    for number, (title, draw) in enumerate(panels, start=1):
        axes = figure.add_subplot(rows, _COLUMNS, number, title=plain(title))
        axes.title.set_fontsize(10)
        draw(axes)
    return figure


def _panels(shown: FrameExplanation, picture: Image.Image) -> Iterator[_Panel]:
    heat = partial(_draw_heat, shown, picture)
    yield label_of(shown.frame) or 'Frame', partial(_draw_picture, picture)
    encoder = {} if shown.encoder is None else {'Encoder': shown.encoder}
    for name, tokens in {**encoder, **shown.hint_maps}.items():
        colours = on_frame(principal_colours(tokens, shown.content), shown.content, picture.size)
        yield f'{name}: principal components', partial(_draw_picture, colours)
    for name, regions in shown.regions.items():
        kind = 'findings' if name in shown.words else 'queries'
        yield f'{name}: {len(regions)} {kind}', partial(_draw_regions, picture, regions)
    for name, text in shown.words.items():
        yield f'{name}: what it says', partial(_draw_note, plain(textwrap.fill(text.strip(), 48)))
    for name, count in shown.token_counts.items():
        if name not in (VISUAL, *shown.hint_maps, *shown.regions, *shown.words):
            shares = [layer[name] for layer in shown.fusion.values() if name in layer]
            if shares and count and np.ptp(shares[0]) > 1e-5:
                yield f'{name}: patches that attend to it', partial(heat, shares[0], None)
            else:
                yield name, partial(_draw_note, f'{count} tokens')
    if shown.fusion:
        yield "Shares of the fusion's attention", partial(_draw_shares, shown)
    top = max((each.max() for each in shown.llm.values()), default=None)  # one scale for both
    for name, attention in shown.llm.items():
        title = f"LLM's attention {name}: {attention.sum():.0%} on this frame"
        yield title, partial(heat, attention, top)
    if not shown.llm:
        needs = "needs model.llm.attention='sdpa',\nand a frame that is one tile"
        yield "LLM's attention", partial(_draw_note, needs)


def _draw_picture(picture: Image.Image | np.ndarray, axes: Axes) -> None:
    axes.imshow(picture)
    axes.set_axis_off()


def _draw_note(text: str, axes: Axes) -> None:
    axes.text(0.5, 0.5, text, ha='center', va='center', color='grey')
    axes.set_axis_off()


def _draw_heat(
    shown: FrameExplanation, picture: Image.Image, values: np.ndarray, top: float | None, axes: Axes
) -> None:
    _draw_picture(picture.convert('L').convert('RGB'), axes)
    overlay = on_frame(values, shown.content, picture.size, smooth=True)
    heat = axes.imshow(overlay, 'inferno', alpha=0.6, vmin=None if top is None else 0, vmax=top)
    scale = axes.inset_axes((1.01, 0, 0.03, 1))
    axes.figure.colorbar(heat, cax=scale, format=PercentFormatter(1)).ax.tick_params(labelsize=7)


def _draw_regions(picture: Image.Image, regions: Sequence[Region], axes: Axes) -> None:
    _draw_picture(picture, axes)
    labels = list(dict.fromkeys(region.label for region in regions))
    palette = np.array([colormaps['tab20'](2 * n % 20 + n // 10 % 2) for n in range(len(labels))])
    colours = palette[[labels.index(region.label) for region in regions]]
    owners = owners_of_pixels(regions, picture.size)
    axes.imshow(colours[owners] * np.where(owners[..., None] < 0, 0, [1, 1, 1, 0.6]))
    for index in reversed(range(len(regions))):  # the most confident on top
        region, colour = regions[index], colours[index]
        is_named = region.score >= _CONFIDENT or index == 0
        if region.box is not None:
            x, y, right, bottom = np.clip(region.box, 0, 1) * np.tile(picture.size, 2) - 0.5
            style = dict(fill=False, color=colour, linewidth=1.5 if is_named else 0.5)
            axes.add_patch(Rectangle((x, y), right - x, bottom - y, **style))
        elif len(own := np.argwhere(owners == index)):
            y, x = own[np.abs(own - np.median(own, axis=0)).sum(axis=1).argmin()]
        else:
            continue
        if is_named:
            tag = dict(facecolor=colour, alpha=0.8, pad=1, linewidth=0)
            side = 'right' if x > 0.8 * picture.width else 'left'
            text = plain(f'{region.label} {region.score:.2f}')
            axes.text(x, max(y, 14), text, fontsize=7, bbox=tag, ha=side, va='bottom', clip_on=True)


def _draw_shares(shown: FrameExplanation, axes: Axes) -> None:
    """Means over the frame's patches, beside what an even spread over the tokens would give."""
    names, shares, even = [], [], []
    for layer, sources in shown.fusion.items():
        counts = {name: shown.token_counts.get(name, 0) for name in sources}
        for name, share in sources.items():
            names.append(plain(name if len(shown.fusion) == 1 else f'{layer}: {name}'))
            shares.append(share[cells_in(shown.content, share.shape)].mean())
            even.append(counts[name] / max(sum(counts.values()), 1))
    places = range(len(names))
    axes.barh(places, shares, color='lightsteelblue')
    axes.plot(even, places, '|', color='black', markersize=14, label='share of the tokens')
    axes.set(xlim=(0, 1.2), xticks=[], yticks=places, yticklabels=[])
    for place, name in enumerate(names):
        axes.text(1.18, place, f'{name}  {shares[place]:.1%}', ha='right', va='center')
    axes.tick_params(left=False)
    axes.set_ylim(len(names) + 0.2, -0.6)
    axes.legend(loc='lower right', fontsize=8, frameon=False)


def _shortened(text: str) -> str:
    return textwrap.shorten(text, 140, placeholder=' …') if ' ' in text[:120] else text[:140]
