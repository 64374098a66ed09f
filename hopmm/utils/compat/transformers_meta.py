"""Swin in transformers 4 reads its drop-path rates out of a tensor, which a meta tensor refuses.

Can be removed with transformers 4.48.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


class _LinspaceOnCpu(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        device = {'device': 'cpu'} if func is torch.linspace else {}
        return func(*args, **{**device, **(kwargs or {})})


@contextmanager
def building_on(device: torch.device | str) -> Iterator[None]:
    with torch.device(device):
        if torch.device(device).type == 'meta':
            with _LinspaceOnCpu():
                yield
        else:
            yield
