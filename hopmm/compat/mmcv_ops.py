"""mmdet and mmseg import mmcv's compiled ops, which mmcv-lite lacks and PyPI has no wheel of. The
one op that hopmm needs, deformable attention, has a PyTorch version and no bf16 kernel.

Can go when mmcv loads its ops on first use, and casts for that kernel itself.
"""

import sys
from functools import cache, wraps
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import torch

from hopmm.errors import UserError


class _AbsentOps(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith('__'):
            raise AttributeError(name)

        def refuse(*_: Any, **__: Any) -> None:
            raise UserError(f"this model needs mmcv's compiled op {name}; install the full mmcv")

        return refuse


@cache
def prepare_mmcv_ops() -> None:
    try:
        import_module('mmcv._ext')
    except ImportError:
        sys.modules['mmcv._ext'] = _AbsentOps('mmcv._ext')
        sys.modules['mmcv._ext'].__spec__ = ModuleSpec('mmcv._ext', None)
    deformable: Any = import_module('mmcv.ops.multi_scale_deform_attn')
    if isinstance(sys.modules['mmcv._ext'], _AbsentOps):
        deformable.IS_CUDA_AVAILABLE = False  # which picks the PyTorch version on a GPU too
    attention = deformable.MultiScaleDeformableAttention
    attention.forward = _in_fp32(attention.forward)


def _in_fp32(forward: Any) -> Any:
    def widen(value: Any) -> Any:
        return value.float() if torch.is_tensor(value) and value.is_floating_point() else value

    @wraps(forward)
    def run(self: Any, *args: Any, **kwargs: Any) -> Any:
        with torch.autocast(self.value_proj.weight.device.type, enabled=False):
            return forward(self, *map(widen, args), **{k: widen(v) for k, v in kwargs.items()})

    return run
