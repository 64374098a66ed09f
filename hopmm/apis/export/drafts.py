"""Writes an export as a draft, which is kept only if it passes its checks."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError
from torch import Tensor

from hopmm.errors import UserError, first_line
from hopmm.utils.files import atomic_path


def check_new_folder(out: Path) -> None:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f'{out} exists; name a new folder')


@contextmanager
def written_draft(out: Path, write: Callable[[Path], None]) -> Iterator[Path]:
    """Yields a folder that `write` has filled. It becomes `out` unless the block raises."""
    with atomic_path(out.resolve()) as draft:
        try:
            write(draft)
        except SafetensorError as error:  # safetensors reports a full disk this way
            raise OSError(first_line(error)) from error
        gc.collect()  # frees the source model before its copy loads
        yield draft


def check_logits(
    out: Path, logits: Tensor, expected: Tensor, tolerance: float, remedy: str
) -> float:
    """Returns the logits' relative difference. Raises if it is above `tolerance`, or NaN."""
    difference = float((logits - expected).norm() / expected.norm())
    if not difference <= tolerance:
        raise UserError(
            f"{out} was not written: its logits differ from the source's by {difference:.1%}; "
            f'{remedy}'
        )
    return difference
