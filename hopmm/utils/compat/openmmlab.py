"""Imports mmdet, mmseg and mmpretrain on demand, with the patches that they need.

mmpretrain's multimodal models fail to import under transformers 5, which breaks mmdet and mmseg
too, so they are switched off. The toolboxes take seconds to import, so they wait until a config
names one.

The switch can be removed when mmpretrain supports transformers 5, and the SSD patch when mmdet
fixes that bug.
"""

import warnings
from functools import cache
from importlib import import_module
from typing import Any

from hopmm.utils.compat.mmcv_ops import prepare_mmcv_ops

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
