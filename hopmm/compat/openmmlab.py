"""mmpretrain's multimodal models do not import under transformers 5, and take mmdet and mmseg down
with them. The three also take seconds to import, so they wait until a config names one.

The switch can go when mmpretrain supports transformers 5, and SSD's patch when mmdet mends it.
"""

import warnings
from functools import cache
from importlib import import_module
from typing import Any

from hopmm.compat.mmcv_ops import prepare_mmcv_ops

TOOLBOXES = ('mmdet', 'mmseg', 'mmpretrain')


@cache
def import_toolbox(name: str, package: str = 'models') -> Any:
    """A package of one of `TOOLBOXES`."""
    with warnings.catch_warnings():
        warnings.simplefilter('ignore')  # about their own use of PyTorch
        prepare_mmcv_ops()
        dependency: Any = import_module('mmpretrain.utils.dependency')
        dependency.WITH_MULTIMODAL = False
        if name == 'mmdet':  # 3.3 predicts with a `loss_cls` that SSD's head never sets
            import_module('mmdet.models').SSDHead.loss_cls = None
        return import_module(f'{name}.{package}')
