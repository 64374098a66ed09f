"""Imports mmdet, mmseg and mmpretrain on demand, with the patches that they need.

The toolboxes take seconds to import, so they wait until a config names one. Each patch can go when
its cause does:

- mmpretrain's multimodal models fail to import under transformers 5, which breaks mmdet and mmseg
  too, so they are switched off.
- mmdet and mmseg import mmcv's compiled ops, which mmcv-lite lacks and PyPI has no wheel of. For
  inference, torchvision provides NMS, RoIAlign and deformable convolution. Deformable attention has
  a PyTorch version in mmcv, and is run in fp32 because it has no bf16 kernel.
"""

import sys
import warnings
from functools import cache, wraps
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torchvision import ops

from hopmm.errors import UserError

TOOLBOXES = ('mmdet', 'mmseg', 'mmpretrain')


@cache
def import_toolbox(name: str, package: str = 'models') -> Any:
    """Imports and returns a subpackage of one of `TOOLBOXES`."""
    with warnings.catch_warnings():
        warnings.simplefilter('ignore')  # about their own use of PyTorch
        prepare_mmcv_ops()
        dependency: Any = import_module('mmpretrain.utils.dependency')
        dependency.WITH_MULTIMODAL = False
        if name == 'mmdet':  # 3.3 predicts with a `loss_cls` that SSD's head never sets
            import_module('mmdet.models').SSDHead.loss_cls = None
        return import_module(f'{name}.{package}')


class _AbsentOps(ModuleType):
    """A replacement for `mmcv._ext`, with the signatures of its kernels."""

    @staticmethod
    def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
        return ops.nms(boxes + boxes.new_tensor([0, 0, offset, offset]), scores, iou_threshold)

    def roi_align_forward(
        self, maps: Tensor, rois: Tensor, output: Tensor, *_: Tensor, pool_mode: int, **options: Any
    ) -> None:
        if pool_mode == 0:
            self.roi_align_with_max_pooling()
        size = options.pop('aligned_height'), options.pop('aligned_width')
        output.copy_(ops.roi_align(maps, rois, size, **options))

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
        stand_ins = {'deform_conv': _deform_conv, 'modulated_deform_conv': _modulated_deform_conv}
        for name, function in stand_ins.items():
            for module in ('mmcv.ops', f'mmcv.ops.{name}'):
                setattr(import_module(module), f'{name}2d', function)
    attention = deformable.MultiScaleDeformableAttention
    attention.forward = _in_fp32(attention.forward)


def _deform_conv(maps: Tensor, offset: Tensor, weight: Tensor, *geometry: Any) -> Tensor:
    """`geometry` starts with the stride, the padding and the dilation. The shapes give the rest."""
    return ops.deform_conv2d(maps, offset, weight, None, *geometry[:3])


def _modulated_deform_conv(
    maps: Tensor, offset: Tensor, mask: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any
) -> Tensor:
    return ops.deform_conv2d(maps, offset, weight, bias, *geometry[:3], mask)


def _in_fp32(forward: Any) -> Any:
    def widen(value: Any) -> Any:
        return value.float() if torch.is_tensor(value) and value.is_floating_point() else value

    @wraps(forward)
    def run(self: Any, *args: Any, **kwargs: Any) -> Any:
        with torch.autocast(self.value_proj.weight.device.type, enabled=False):
            return forward(self, *map(widen, args), **{k: widen(v) for k, v in kwargs.items()})

    return run
