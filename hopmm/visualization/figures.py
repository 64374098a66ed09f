"""matplotlib's figures, without pyplot, which has global state and wants a screen."""

from pathlib import Path

from matplotlib.figure import Figure

from hopmm.errors import UserError
from hopmm.utils.files import atomic_path

_FORMATS = ('png', 'jpg', 'jpeg', 'pdf', 'svg')


def check_format(path: Path) -> str:
    if (kind := path.suffix.lower().lstrip('.')) not in _FORMATS:
        raise UserError(f'{path}: end the name in .png, .jpg, .pdf or .svg')
    return kind


def save_figure(figure: Figure, path: Path) -> None:
    with atomic_path(path) as draft:
        figure.savefig(draft, format=check_format(path))


def plain(text: str) -> str:
    """matplotlib would read what stands between dollar signs as a formula."""
    return text.replace('$', r'\$')
