"""Speeds up fp32 linear layers on a few rows, on AMD processors.

There, MKL's `linear` reaches only half the memory bandwidth. The same product is twice as fast with
the weight as the left operand, split into one chunk per thread.

Can be removed when PyTorch chooses that form itself.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

_FEW_ROWS = 16


@contextmanager
def fast_on_few_rows(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Patches the linear layers for a decoding step. A `TorchFunctionMode` would slow all ops."""
    applies = device.type == 'cpu' and not torch.is_autocast_enabled('cpu') and _is_mkl_on_amd()
    layers = [each for each in (model.modules() if applies else ()) if _is_plain_linear(each)]
    for layer in layers:
        vars(layer)['forward'] = partial(_weight_first, layer)
    try:
        yield
    finally:
        for layer in layers:
            vars(layer).pop('forward', None)


def _is_plain_linear(module: nn.Module) -> bool:
    return type(module) is nn.Linear and 'forward' not in vars(module)


def _weight_first(layer: Any, inputs: Tensor) -> Tensor:
    weight, bias, threads = layer.weight, layer.bias, torch.get_num_threads()
    outputs, width = weight.shape
    is_plain = type(weight) is nn.Parameter and weight.dtype == torch.float32
    if not is_plain or inputs.numel() > _FEW_ROWS * width:
        return linear(inputs, weight, bias)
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
