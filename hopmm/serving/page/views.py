"""The page's HTML: the blank page, and what an answer adds to it."""

import base64
import io
import random
from collections.abc import Sequence
from typing import Any

from jinja2 import Environment, PackageLoader

from hopmm.analysis.explanation import Explanation
from hopmm.datasets.toy import Scene, draw_scene
from hopmm.serving.limits import Limits
from hopmm.structures import Frame
from hopmm.visualization.panels import draw_panel, panels_of
from hopmm.visualization.pictures import base64_jpeg, captions_of

_EXAMPLES = [
    (Scene('red', True, 'left'), 'What colour is the traffic light?', 'Red.; Green.'),
    (Scene('green', False, 'right'), 'Is there a car ahead?', 'Yes.; No.'),
    (Scene('green', True, 'left'), 'On which side is the pedestrian?', ''),
]
_environment = Environment(loader=PackageLoader('hopmm.serving.page', '.'), autoescape=True)


def render(macro: str, *arguments: Any) -> str:
    return str(getattr(_environment.get_template('views.html').module, macro)(*arguments))


def blank_page(name: str, model: Any, limits: Limits) -> str:
    examples = [
        (_data_url(draw_scene(scene, random.Random(0))[0].save, 'png'), question, choices)
        for scene, question, choices in _EXAMPLES
    ]
    columns = ['COLUMN'] if model.columns_read is None else sorted(model.columns_read)
    return render('page', name, list(model.hints), columns, examples, limits)


def thumbnail(frame: Frame) -> str:
    return f'data:image/jpeg;base64,{base64_jpeg(frame, (192, 144))}'


def captioned_frames(seen: Explanation, names: Sequence[str]) -> list[tuple[str, str]]:
    """Returns each frame's thumbnail and caption. `names` has one for each, or one video's."""
    frames = [shown.frame for shown in seen.frames]
    return list(zip(map(thumbnail, frames), captions_of(frames, names), strict=True))


def panels(seen: Explanation, frames: Sequence[tuple[str, str]]) -> str:
    drawn = [_drawn_panels(seen, number) for number in range(len(frames))]
    return render('panels', seen.question, frames, drawn, seen.frame_shares())


def _drawn_panels(seen: Explanation, frame: int) -> list[dict[str, str]]:
    """Each has a `title`, a `meaning`, and either its `text` or its `picture`."""
    drawn = []
    for title, meaning, content in panels_of(seen, frame):
        if isinstance(content, str):
            drawn.append(dict(title=title, meaning=meaning, text=content))
            continue
        figure = draw_panel(content, seen.frames[frame])
        picture = _data_url(figure.savefig, 'jpeg', dpi=140, bbox_inches='tight', pad_inches=0.02)
        drawn.append(dict(title=title, meaning=meaning, picture=picture))
    return drawn


def _data_url(save: Any, format: str, **options: Any) -> str:
    file = io.BytesIO()
    save(file, format=format, **options)
    return f'data:image/{format};base64,{base64.b64encode(file.getvalue()).decode()}'
