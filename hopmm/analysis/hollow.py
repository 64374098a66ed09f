"""Runs a model of any size in seconds and in little memory, to find its shapes and its cost.

The meta device is not enough, since `forward` reads values such as masks. Instead, each weight of a
hollow model is one zero expanded to its shape, and matrix products are counted and return zeros.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.functional import conv2d, conv3d, conv_transpose2d, linear
from torch.nn.functional import scaled_dot_product_attention as attend
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only
from torch.utils.flop_counter import FlopCounterMode

from hopmm.config.components import build
from hopmm.models import HoP
from hopmm.models.pretrained.modules import pretrained_parts
from hopmm.registry import MODELS
from hopmm.utils.compat.transformers_building import building_on

_WITH_WEIGHTS = (linear, conv2d, conv3d, conv_transpose2d, torch.addmm)
_PRODUCTS = (attend, torch.matmul, torch.Tensor.matmul, torch.bmm, torch.einsum)


def build_hollow(model_cfg: Mapping) -> Any:
    """Builds a model whose weights take no memory."""
    with building_on('meta'):
        model = build(MODELS, model_cfg, 'model')
        if isinstance(model, HoP):
            model.llm.prepare()
    for part in pretrained_parts(model).values():
        part.source = None
    stand_ins: dict[torch.Tensor, torch.Tensor] = {}  # so that tied weights stay one
    for module in model.modules():
        for tensors in (module._parameters, module._buffers):
            for name, tensor in tensors.items():
                if tensor is not None:
                    tensors[name] = stand_ins.setdefault(tensor, _zeros_for(tensor))
    return model.eval()


class ProductCounter(TorchFunctionMode):
    """Counts multiply-adds by `(part, 'weights' or 'attention')`, without computing them."""

    def __init__(self) -> None:
        super().__init__()
        self.part = ''
        self.largest_output = 0
        """The number of elements in the largest output of a layer with weights."""
        self.counts: Counter[tuple[str, str]] = Counter()

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        is_fused = func is nn.functional.multi_head_attention_forward
        if not is_fused and func not in _WITH_WEIGHTS and func not in _PRODUCTS:
            return func(*args, **kwargs or {})
        args, kwargs = tree_map_only(torch.Tensor, lambda x: x.to('meta'), (args, kwargs or {}))
        with FlopCounterMode(display=False) as counter:
            result = func(*args, **kwargs)
        if func in _WITH_WEIGHTS:
            self.largest_output = max(self.largest_output, result.numel())
        for op, flops in counter.get_flop_counts().get('Global', {}).items():
            has_weights = func in _WITH_WEIGHTS or (is_fused and op is not torch.ops.aten.bmm)
            self.counts[self.part, 'weights' if has_weights else 'attention'] += flops // 2
        return tree_map_only(torch.Tensor, lambda x: torch.zeros(x.shape, dtype=x.dtype), result)


def _zeros_for(tensor: torch.Tensor) -> torch.Tensor:
    zeros = torch.zeros((), dtype=tensor.dtype).expand(tensor.shape)
    return nn.Parameter(zeros, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else zeros
