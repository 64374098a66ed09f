"""mmengine's checkpoints pickle its log history beside the tensors, so `weights_only` refuses them.

Can be removed when OpenMMLab's and xtuner's checkpoints hold tensors alone.
"""

import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, _weights_only_unpickler


class _Skipped:
    """Stands in for each class or function that the file names, so that none of them runs."""

    def __init__(self, *_: Any, **__: Any) -> None: ...

    def __setstate__(self, _: Any) -> None: ...


def load_pickled_tensors(path: Path) -> dict[str, Tensor]:
    content = load_pickled(path)
    return content.get('state_dict', content)


def load_pickled(path: Path) -> dict[str, Any]:
    is_zip = zipfile.is_zipfile(path)  # mmdet publishes its checkpoints in the legacy format
    unsafe_in = (
        torch.serialization.get_unsafe_globals_in_checkpoint if is_zip else _globals_in_legacy
    )
    named = unsafe_in(path)
    with torch.serialization.safe_globals([(_Skipped, name) for name in named]):
        return torch.load(path, map_location='cpu', weights_only=True, mmap=is_zip)


def _globals_in_legacy(path: Path) -> set[str]:
    """Lists the unsafe globals in a legacy checkpoint, whose fourth pickle is the content."""
    with path.open('rb') as file:
        named = [_weights_only_unpickler.get_globals_in_pkl(file) for _ in range(4)][-1]
    return named - _weights_only_unpickler._get_allowed_globals().keys()
