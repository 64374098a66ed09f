"""On AMD processors, MKL's fp32 `linear` on a few rows reaches half the memory's bandwidth. With
the weight on the left and in one part a thread, the same product is twice as fast.

Can go when PyTorch chooses that form itself.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode

_FEW_ROWS = 16


def fast_on_few_rows(device: torch.device) -> AbstractContextManager:
    """For a decoding step."""
    applies = device.type == 'cpu' and not torch.is_autocast_enabled('cpu') and _is_mkl_on_amd()
    return WeightFirstProducts() if applies else nullcontext()


class WeightFirstProducts(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if func is linear and not kwargs and _suits(*args[:2]):
            return _weight_first(*args)
        return func(*args, **kwargs or {})


def _suits(inputs: Tensor, weight: Tensor) -> bool:
    is_plain = type(weight) is torch.nn.Parameter and weight.dtype == torch.float32
    return is_plain and weight.ndim == 2 and 0 < inputs.numel() <= _FEW_ROWS * weight.shape[1]


def _weight_first(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    (outputs, width), threads = weight.shape, torch.get_num_threads()
    parts = 1 if outputs % threads else threads
    columns = inputs.reshape(-1, width).T.expand(parts, -1, -1)
    product = torch.bmm(weight.reshape(parts, -1, width), columns).view(outputs, -1).T
    result = product.contiguous().view(*inputs.shape[:-1], outputs)
    return result if bias is None else result + bias


@cache
def _is_mkl_on_amd() -> bool:
    with suppress(OSError):
        is_amd = 'AuthenticAMD' in Path('/proc/cpuinfo').read_text()
        return is_amd and torch.backends.mkl.is_available()
    return False
