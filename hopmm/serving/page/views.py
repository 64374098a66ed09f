"""The page's HTML, from the macros in views.html. Jinja escapes all text."""

import base64
import io
from typing import Any

from jinja2 import Environment, PackageLoader

from hopmm.analysis.explanation import Explanation
from hopmm.visualization.panels import draw_panel, panels_of

_environment = Environment(loader=PackageLoader('hopmm.serving.page', '.'), autoescape=True)


def render(macro: str, *arguments: Any) -> str:
    return str(getattr(_environment.get_template('views.html').module, macro)(*arguments))


def drawn_panels(seen: Explanation, frame: int) -> list[dict[str, str]]:
    """Each has a `title`, a `meaning`, and either its `text` or a base64 `jpeg`."""
    panels = []
    for title, meaning, content in panels_of(seen, frame):
        if isinstance(content, str):
            panels.append(dict(title=title, meaning=meaning, text=content))
            continue
        jpeg, figure = io.BytesIO(), draw_panel(content, seen.frames[frame])
        figure.savefig(jpeg, format='jpeg', dpi=140, bbox_inches='tight', pad_inches=0.02)
        encoded = base64.b64encode(jpeg.getvalue()).decode()
        panels.append(dict(title=title, meaning=meaning, jpeg=encoded))
    return panels
