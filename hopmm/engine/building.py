from collections.abc import Mapping

import torch
from torch import nn

from hopmm.config.components import build
from hopmm.engine.feature_cache import MemoryFeatureCache
from hopmm.engine.precision import Bf16Autocast, choose_precision
from hopmm.registry import MODELS


def default_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device('cuda', torch.cuda.current_device())
    return torch.device('cpu')


def build_model(
    model_cfg: Mapping,
    device: torch.device | str | None = None,
    precision: str = 'auto',
    feature_cache: Mapping | None = None,
) -> nn.Module:
    """Builds a model, loads its pretrained weights and readies it to run on `device`.

    The runner and the inferencer both come through here.
    """
    device = default_device() if device is None else torch.device(device)
    precision = choose_precision(precision, device)
    model = build(MODELS, model_cfg, 'model', nn.Module)
    model.init_weights()
    model.to(device)
    if precision == 'bf16':
        Bf16Autocast(model, device)
    if hasattr(model, 'feature_cache'):
        model.feature_cache = MemoryFeatureCache(**(feature_cache or {}))
    return model
