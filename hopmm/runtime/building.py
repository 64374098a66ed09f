from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from hopmm.config.components import build
from hopmm.errors import UserError, first_line
from hopmm.models import HoP
from hopmm.models.pretrained.modules import load_pretrained
from hopmm.models.remote import EngineClient, RemoteLLM
from hopmm.models.token_source import FeatureCache
from hopmm.registry import MODELS
from hopmm.runtime.compiling import compile_model, compile_options
from hopmm.runtime.disk_cache import DiskFeatureCache
from hopmm.runtime.feature_cache import MemoryFeatureCache
from hopmm.runtime.precision import Bf16Autocast, choose_precision, narrow_frozen_towers
from hopmm.runtime.sharding import FSDP2


def default_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device('cuda', torch.cuda.current_device())
    return torch.device('cpu')


def check_device(device: str | torch.device | None) -> None:
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError) as error:
        raise UserError(f'cannot use the device {device!r}: {first_line(error)}') from error


def wants_sharding(model_wrapper_cfg: Mapping | None) -> bool:
    return (model_wrapper_cfg or {}).get('type') in ('FSDP2', FSDP2)


def build_cache(model: nn.Module, feature_cache: Mapping | None) -> MemoryFeatureCache:
    settings = dict(feature_cache or {})
    folder = settings.pop('folder', None)
    return DiskFeatureCache(model, folder, **settings) if folder else MemoryFeatureCache(**settings)


def attach_cache(model: nn.Module, cache: FeatureCache) -> None:
    for module in model.modules():
        if hasattr(module, 'feature_cache'):
            setattr(module, 'feature_cache', cache)  # noqa: B010


def build_model(
    model_cfg: Mapping | nn.Module,
    device: torch.device | str | None = None,
    precision: str = 'auto',
    feature_cache: Mapping | None = None,
    *,
    for_training: bool = True,
    for_checkpoint: bool = False,
    sharding: FSDP2 | None = None,
    compile: bool | Mapping | None = None,
    engine: EngineClient | None = None,
) -> nn.Module:
    """Builds a model, loads its pretrained weights, and readies it to run on `device`.

    The runner and the inferencer both come through here.

    Args:
        for_training: In bf16, an LLM that is frozen or not for training has bf16 weights too.
        for_checkpoint: A checkpoint is to follow, whose adapter has learnt to fit its neighbours.
        compile: True, or arguments of `torch.compile`. See `compile_model`.
        engine: It runs an export's LLM, of which only the embeddings are then loaded.
    """
    compiling = compile_options(compile)
    device = default_device() if device is None else torch.device(device)
    precision = choose_precision(precision, device)
    model: Any = model_cfg
    if not isinstance(model, nn.Module):
        model = build(MODELS, model_cfg, 'model', nn.Module)
    if engine is not None:
        if for_training or not isinstance(model, HoP):
            raise UserError('engine_url is for answering questions, and not for training')
        model.llm = RemoteLLM(model.llm, engine)
    if isinstance(model, HoP):
        if not for_checkpoint:
            model.adapter.check_neighbours(model.encoder, model.llm)
        trains = for_training and any(weight.requires_grad for weight in model.llm.parameters())
        if precision == 'bf16' and not trains:
            model.llm.cast_weights(torch.bfloat16)
        if sharding and all(weight.requires_grad for weight in model.llm.layers.parameters()):
            load_pretrained(model.llm, as_stored=True, where='model.llm')
            for weight in model.llm.parameters():
                weight.data = weight.data if weight.requires_grad else weight.data.float()
    load_pretrained(model)  # first, since mmengine's own init_weights reads every tensor
    model.init_weights()
    if sharding:
        sharding.apply(model, device, precision)
    if precision == 'bf16' and isinstance(model, HoP):
        narrow_frozen_towers(model)
    model.to(device)
    if precision == 'bf16':
        Bf16Autocast(model, device)
    attach_cache(model, build_cache(model, feature_cache))
    if compiling is not None and isinstance(model, HoP):
        compile_model(model, device, compiling)
    return model
