"""mmengine's checkpoints pickle its log history beside the tensors, so `weights_only` refuses them.

Can go when OpenMMLab's and xtuner's checkpoints hold tensors alone.
"""

import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor


class _Skipped:
    """Stands in for each class or function that the file names, so that none of them runs."""

    def __init__(self, *_: Any, **__: Any) -> None: ...

    def __setstate__(self, _: Any) -> None: ...


def load_pickled_tensors(path: Path) -> dict[str, Tensor]:
    content = load_pickled(path)
    return content.get('state_dict', content)


def load_pickled(path: Path) -> dict[str, Any]:
    is_zip = zipfile.is_zipfile(path)  # files from before PyTorch 1.6 are not
    named = torch.serialization.get_unsafe_globals_in_checkpoint(path) if is_zip else []
    with torch.serialization.safe_globals([(_Skipped, name) for name in named]):
        return torch.load(path, map_location='cpu', weights_only=True, mmap=is_zip)
