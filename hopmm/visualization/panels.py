"""The paper's pictures, for one frame of an `Explanation`: each on its own, or as one figure."""

import textwrap
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from PIL import Image

from hopmm.analysis.explanation import VISUAL, Explanation, FrameExplanation
from hopmm.structures.view import cells_in
from hopmm.visualization.overlays import draw_regions, label_colours, on_frame, principal_colours
from hopmm.visualization.pictures import label_of, plain

_COLUMNS, _INCHES, _SIDE = 3, 4.2, 640


class Panel(NamedTuple):
    title: str
    meaning: str
    """One line for a reader who has not seen this kind of panel."""
    content: Callable[[Axes], object] | str
    """What draws it, or its text."""


def draw_explanation(explanation: Explanation, frame: int = 0) -> Figure:
    """All of one frame's panels in a grid, under the question and its answers."""
    panels = list(panels_of(explanation, frame))
    rows = -(-len(panels) // _COLUMNS)
    height = _INCHES * _aspect(explanation.frames[frame]) + 0.8
    figure = Figure((_COLUMNS * _INCHES, rows * height + 0.8), layout='constrained')
    lines = [_shortened(explanation.question)]
    lines += [f'{name.capitalize()}: {_shortened(a)}' for name, a in explanation.answers.items()]
    figure.suptitle(plain('\n'.join(lines)), x=0.005, ha='left', fontsize=11)
    for number, (title, _, content) in enumerate(panels, start=1):
        axes = figure.add_subplot(rows, _COLUMNS, number, title=plain(textwrap.fill(title, 58)))
        axes.title.set_fontsize(10)
        (partial(_draw_note, content) if isinstance(content, str) else content)(axes)
    return figure


def draw_panel(draw: Callable[[Axes], object], shown: FrameExplanation) -> Figure:
    """One panel without its title. Save it with `bbox_inches='tight'`, to include its legend."""
    figure = Figure((_INCHES, _INCHES * _aspect(shown)))
    draw(figure.add_axes((0, 0, 1, 1)))
    return figure


def panels_of(explanation: Explanation, frame: int) -> Iterator[Panel]:
    shown, count = explanation.frames[frame], len(explanation.frames)
    picture = Image.fromarray(shown.frame.pixels)
    picture.thumbnail((_SIDE, _SIDE))
    title = 'Frame' if count == 1 else f'Frame {frame + 1} of {count}'
    title = ', '.join(filter(None, (title, label_of(shown.frame))))
    yield Panel(title, 'What the model was shown.', partial(_draw_picture, picture))
    yield from _hint_panels(explanation, shown, picture)
    yield from _fusion_panels(shown, picture)
    yield from _llm_panels(explanation, frame, picture)


def _hint_panels(
    explanation: Explanation, shown: FrameExplanation, picture: Image.Image
) -> Iterator[Panel]:
    encoder = {} if shown.encoder is None else {'Encoder': shown.encoder}
    for name, tokens in {**encoder, **shown.hint_maps}.items():
        colours = on_frame(principal_colours(tokens, shown.content), shown.content, picture.size)
        meaning = 'Patches with similar tokens have similar colours, within this picture only.'
        yield Panel(f'{name}: principal components', meaning, partial(_draw_picture, colours))
    for name, regions in shown.regions.items():
        kind = 'findings' if name in shown.words else 'queries'
        palette = label_colours(r for f in explanation.frames for r in f.regions.get(name, ()))
        meaning = 'What this hint found. The legend gives each class and its best confidence.'
        draw = partial(draw_regions, picture, regions, palette)
        yield Panel(f'{name}: {len(regions)} {kind}', meaning, draw)
    for name, text in shown.words.items():
        yield Panel(f'{name}: what it says', 'The LLM reads this after the frame.', text.strip())


def _fusion_panels(shown: FrameExplanation, picture: Image.Image) -> Iterator[Panel]:
    for name, count in shown.token_counts.items():
        if name in (VISUAL, *shown.hint_maps, *shown.regions, *shown.words):
            continue
        shares = [layer[name] for layer in shown.fusion.values() if name in layer]
        if shares and count and np.ptp(shares[0]) > 1e-5:
            meaning = 'Brighter patches give this hint more of their attention in the fusion.'
            draw = partial(_draw_heat, shown, picture, shares[0], None)
            yield Panel(f'{name}: patches that attend to it', meaning, draw)
        else:
            yield Panel(name, "This hint's tokens have no place in the frame.", f'{count} tokens')
    if shown.fusion:
        meaning = 'How much the patches attend to each source. A tick marks an even spread.'
        yield Panel("Shares of the fusion's attention", meaning, partial(_draw_shares, shown))


def _llm_panels(explanation: Explanation, frame: int, picture: Image.Image) -> Iterator[Panel]:
    shown, count = explanation.frames[frame], len(explanation.frames)
    if not shown.llm:
        needs = "needs model.llm.attention='sdpa', and a frame that is one tile"
        yield Panel("LLM's attention", 'Where the LLM looked as it answered.', needs)
        return
    meaning = 'Brighter is where the LLM looked as it answered. All frames share one scale.'
    values = [patches.ravel() for each in explanation.frames for patches in each.llm.values()]
    top = np.percentile(np.concatenate(values), 99)  # an attention sink would darken all the rest
    for name, attention in shown.llm.items():
        share = f'{attention.sum():.1%} on this frame'
        if count > 1:  # most attention goes to the text, which would leave each frame about 1%
            share = f"{explanation.frame_shares(name)[frame]:.0%} of the {count} frames' total"
        draw = partial(_draw_heat, shown, picture, attention, top)
        yield Panel(f"LLM's attention {name}: {share}", meaning, draw)


def _aspect(shown: FrameExplanation) -> float:
    height, width = shown.frame.pixels.shape[:2]
    return float(np.clip(height / width, 0.5, 1.2))


def _draw_picture(picture: Image.Image | np.ndarray, axes: Axes) -> None:
    axes.imshow(picture)
    axes.set_axis_off()


def _draw_note(text: str, axes: Axes) -> None:
    axes.text(0.5, 0.5, plain(textwrap.fill(text, 48)), ha='center', va='center', color='grey')
    axes.set_axis_off()


def _draw_heat(
    shown: FrameExplanation, picture: Image.Image, values: np.ndarray, top: float | None, axes: Axes
) -> None:
    _draw_picture(picture.convert('L').convert('RGB'), axes)
    overlay = on_frame(values, shown.content, picture.size, smooth=True)
    heat = axes.imshow(overlay, 'inferno', alpha=0.6, vmin=None if top is None else 0, vmax=top)
    scale = axes.inset_axes((0.1, -0.07, 0.8, 0.04))
    style: dict = dict(orientation='horizontal', extend='neither' if top is None else 'max')
    bar = axes.figure.colorbar(heat, scale, format=PercentFormatter(1), **style)
    bar.ax.locator_params(nbins=4)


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
    axes.legend(loc='lower right', frameon=False)


def _shortened(text: str) -> str:
    return textwrap.shorten(text, 140, placeholder=' …') if ' ' in text[:120] else text[:140]
