"""Makes PyTorch faster on a CPU.

Without native bf16, its bf16 products are many times slower than fp32. Casting the operands of one
product at a time lets the weights stay in bf16. That can go when PyTorch's fallback kernels do it.

glibc returns large freed tensors to the kernel, which causes page faults later. Preventing that can
go when PyTorch's CPU allocator caches its blocks, as the CUDA one does.
"""

import ctypes
import platform
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.functional import conv2d, linear, scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

_FEW_ROWS = 4  # up to this many rows, casting a weight costs more than it saves
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from malloc.h


class WidenedProducts(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        is_product = args and func in (linear, conv2d, scaled_dot_product_attention)
        if not is_product or not torch.is_autocast_enabled('cpu'):
            return func(*args, **kwargs)
        if func is linear and args[0].numel() <= _FEW_ROWS * args[0].shape[-1]:
            return func(*args, **kwargs)
        with torch.autocast('cpu', enabled=False):
            return func(*map(_widen, args), **{k: _widen(v) for k, v in kwargs.items()}).bfloat16()


def keep_freed_memory() -> None:
    if platform.libc_ver()[0] == 'glibc':
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def release_freed_memory() -> None:
    """Returns free memory to the kernel, including the gaps that build up between small blocks."""
    if platform.libc_ver()[0] == 'glibc':
        ctypes.CDLL(None).malloc_trim(0)


def _widen(value: Any) -> Any:
    return value.float() if torch.is_tensor(value) and value.is_floating_point() else value
