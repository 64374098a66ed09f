from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from hopmm.config.components import build
from hopmm.errors import UserError
from hopmm.models import HoP
from hopmm.models.feature_cache import FeatureCache, MemoryFeatureCache
from hopmm.models.llms.int4 import pack_int4
from hopmm.models.pretrained.modules import load_pretrained
from hopmm.models.remote.client import EngineClient
from hopmm.models.remote.endpoint import Endpoint
from hopmm.models.remote.llm import RemoteLLM
from hopmm.models.remote.served import ServedModel
from hopmm.models.runtime.compiling import compile_model, compile_options
from hopmm.models.runtime.disk_cache import DiskFeatureCache
from hopmm.models.runtime.precision import Bf16Autocast, choose_precision, narrow_frozen_towers
from hopmm.models.runtime.sharding import FSDP2
from hopmm.registry import MODELS
from hopmm.utils.devices import choose_attention_backends, default_device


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

    Both the runner and the inferencer build their model with this function.

    Args:
        model_cfg: A config's `model`, or a model that is already built.
        device: By default the current GPU if there is one, and otherwise the CPU.
        precision: `bf16`, `fp32` or `auto`, which is bf16 if the device supports it natively.
        feature_cache: The settings of the cache of frozen features, such as `max_gb`. With a
            `folder`, the features are cached on disk.
        for_training: Whether the model will be trained. In bf16, the weights of an LLM that will
            not train are cast to bf16 too.
        for_checkpoint: Whether a checkpoint will be loaded next. Its adapter is already trained,
            so the check that the adapter suits the encoder and the LLM is skipped.
        sharding: The FSDP2 settings with which to shard the model, if any.
        compile: True, or a dict of arguments of `torch.compile`.
        engine: The client of a vLLM server that runs an export's LLM. Only the LLM's input
            embeddings are then loaded.

    Returns:
        The model, on `device`.

    Examples:
        >>> from hopmm.config.loading import load_config
        >>> from hopmm.models.tiny import shrink
        >>> from hopmm.models.runtime.building import build_model
        >>> model_cfg = shrink(load_config('hop_smolvlm-256m_camvid').model)
        >>> model = build_model(model_cfg, 'cpu', precision='bf16', for_training=False)
        >>> next(model.llm.parameters()).dtype
        torch.bfloat16
    """
    compiling = compile_options(compile)
    device = default_device() if device is None else torch.device(device)
    precision = choose_precision(precision, device)
    choose_attention_backends()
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
    if isinstance(model, HoP) and for_training and not for_checkpoint:
        model.check_training()
    if sharding:
        sharding.apply(model, device, precision)
    if precision == 'bf16' and isinstance(model, HoP):
        narrow_frozen_towers(model)
    model.to(device)
    pack_int4(model)
    if precision == 'bf16':
        Bf16Autocast(model, device)
    attach_cache(model, build_cache(model, feature_cache))
    if compiling is not None and isinstance(model, HoP):
        compile_model(model, device, compiling)
    return model


def build_served_model(
    endpoint: Endpoint, model_cfg: Mapping, device: torch.device | str | None
) -> ServedModel:
    """Builds the stand-in for a model at an endpoint. A config with a `type` writes its prompts."""
    is_source = 'type' in model_cfg and endpoint.server != 'hopmm'
    source = build(MODELS, model_cfg, 'model', HoP) if is_source else None
    if 'type' not in model_cfg:
        if model_cfg.get('max_visual_tokens') is not None:
            raise UserError('with --endpoint, --max-visual-tokens needs the served --model')
        if model_cfg.get('processor') and endpoint.server != 'vllm':
            raise UserError('with --endpoint, --processor is only for vLLM')
    model = ServedModel(endpoint, model_cfg, source)
    load_pretrained(model)
    if source is not None:
        source.check_hints()
    attach_cache(model, MemoryFeatureCache())
    return model.to(default_device() if device is None else device).requires_grad_(False).eval()
