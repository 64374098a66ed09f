"""Finds the model that a name, a config or a folder stands for, and loads it for inference."""

import os
import re
import sys
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from mmengine.config import Config

from hopmm.config.catalog import list_models
from hopmm.config.loading import load_config
from hopmm.config.plugins import import_plugins
from hopmm.errors import UserError
from hopmm.models.checkpoints.as_trained import model_as_trained
from hopmm.models.checkpoints.folder import BEST, LAST_CHECKPOINT, Checkpoint
from hopmm.models.remote.client import EngineClient
from hopmm.models.remote.endpoint import Endpoint
from hopmm.models.runtime.building import build_model, build_served_model
from hopmm.utils.devices import check_device

# A mistyped path in one of these folders must not be sent to the hub as a model's name.
_OWN_FOLDERS = ('work_dirs', 'configs')


def load_model(
    model: str | os.PathLike | Config | None,
    weights: str | os.PathLike | None = None,
    device: str | torch.device | None = None,
    precision: str | None = None,
    compile: bool | Mapping | None = None,
    processor: Mapping | None = None,
    engine: EngineClient | None = None,
    without_hints: Collection[str] = (),
    video: Mapping | None = None,
    max_visual_tokens: int | None = None,
    endpoint: Endpoint | None = None,
) -> tuple[Any, Mapping]:
    """Builds a model for inference, and loads its weights.

    Args:
        model: A config name, config, checkpoint, export or VLM, as for `HoPInferencer`.
        weights: A checkpoint to load, if `model` is a config.
        device: The device to run on. Defaults to a GPU, if there is one.
        precision: `auto`, `bf16` or `fp32`. Defaults to the config's `precision`.
        compile: Whether to use `torch.compile`, or its arguments. Defaults to the config's
            `compile`.
        processor: Options of a base's image processor. They replace `model.processor`.
        engine: The client of a vLLM server that runs this export's LLM.
        without_hints: The names of hints to leave out, of a model trained with `hint_dropout`.
        video: How frames are sampled from a video. It replaces `model.video`.
        max_visual_tokens: The most tokens that a base may make of a clip. It replaces the model's.
        endpoint: A server that answers in place of the LLM. `model` may then be None.

    Returns:
        The model in eval mode, and its config, whose `load_from` is the checkpoint's folder.

    Examples:
        >>> from hopmm.apis.model_loading import load_model
        >>> model, config = load_model('work_dirs/hop', device='cpu')
        >>> list(model.hints)
        ['affinity', 'semantic', 'question']
    """
    check_device(device)
    require_one_server(endpoint, engine)
    if endpoint and isinstance(model, str) and _is_served_name(model, endpoint):
        endpoint.given_name, model = model, None
    if model is None and (weights or not endpoint):
        raise UserError('name the model with --model, or a served one with --endpoint')
    if endpoint and endpoint.server == 'hopmm':
        _refuse_prompt_options(processor, max_visual_tokens, without_hints)
    cfg, checkpoint = ({'model': {}}, None) if model is None else _find_model(model, weights)
    given = dict(processor=processor or None, video=video, max_visual_tokens=max_visual_tokens)
    cfg['model'] = cfg['model'] | {key: value for key, value in given.items() if value is not None}
    if without_hints:
        cfg['model'] = _without(cfg['model'], without_hints)
    if endpoint:
        print(f'Endpoint: {endpoint.name} at {endpoint.api.url}', file=sys.stderr)
        built: Any = build_served_model(endpoint, cfg['model'], device)
    else:
        print(f'Checkpoint: {cfg.get("load_from") or "pretrained"}', file=sys.stderr)
        built = build_model(
            cfg['model'],
            device,
            precision or cfg.get('precision', 'auto'),
            cfg.get('feature_cache'),
            for_training=False,
            for_checkpoint=checkpoint is not None,
            compile=cfg.get('compile') if compile is None else compile,
            engine=engine,
        )
        if not hasattr(built, 'llm'):
            kind = type(built).__name__
            raise UserError(f'{kind} answers no questions; name the model that uses it')
    if checkpoint is not None:
        checkpoint.load_into(built, cfg['model'])
    return built.eval(), cfg


def require_one_server(endpoint: Endpoint | None, engine: EngineClient | str | None) -> None:
    if endpoint and engine:
        raise UserError('give either --endpoint or --engine-url')


def choose_batch_size(given: int | None, default: int, endpoint: Endpoint | None) -> int:
    if endpoint and given is not None:
        raise UserError('with --endpoint, --batch-size has no effect; set --endpoint-workers')
    return endpoint.batch_size if endpoint else given or default


def _refuse_prompt_options(
    processor: Mapping | None, max_visual_tokens: int | None, without_hints: Collection[str]
) -> None:
    fault = 'has no effect here, since `hopmm serve` writes its own prompts'
    if processor or max_visual_tokens is not None:
        flag = '--processor' if processor else '--max-visual-tokens'
        raise UserError(f'{flag} {fault}; give it to that command')
    if without_hints:
        raise UserError(f'--without-hint {fault}; serve an export that was made with that flag')


def _is_served_name(model: str, endpoint: Endpoint) -> bool:
    is_listed = model in endpoint.cards and endpoint.given_name in (None, model)
    return is_listed and not os.path.exists(model) and model not in list_models()


def _without(model: Mapping, names: Collection[str]) -> dict[str, Any]:
    hints = {name: hint for name, hint in (model.get('hints') or {}).items() if hint is not None}
    if unknown := [name for name in names if name not in hints]:
        raise UserError(
            f'no hint {unknown[0]!r} to leave out; there is {", ".join(hints) or "none"}'
        )
    if not model.get('hint_dropout'):
        raise UserError(
            'this model has never answered without its hints; train it with hint_dropout'
        )
    return {**model, 'hints': {name: hint for name, hint in hints.items() if name not in names}}


def _find_model(
    model: str | os.PathLike | Config, weights: str | os.PathLike | None
) -> tuple[dict[str, Any], Checkpoint | None]:
    """Returns the config to build, whose `load_from` is the checkpoint's folder, and that."""
    if isinstance(model, Config):
        import_plugins(model.get('custom_imports'))
        cfg = model
    elif names_a_base(model):
        cfg = Config({'model': {'type': 'HoP', 'base': os.fspath(model)}})
    elif Path(model).is_dir() or Path(model).name in (LAST_CHECKPOINT, BEST):
        cfg, weights = None, weights or model
    else:
        cfg = load_config(model)
    if not (weights := weights or cfg.get('load_from')):
        return cfg.to_dict(), None
    checkpoint = Checkpoint.open(weights, best=True)
    if cfg is None:
        settings = checkpoint.trusted_config()
    else:
        settings = {**cfg.to_dict(), 'model': model_as_trained(checkpoint, cfg)}
    return {**settings, 'load_from': str(checkpoint.folder)}, checkpoint


def names_a_base(model: str | os.PathLike) -> bool:
    """Whether `model` is a folder saved by transformers, or looks like a hub name."""
    path = Path(model)
    if path.exists():
        return (path / 'config.json').is_file()
    is_hub_name = re.fullmatch(r'\w[\w.-]*/[\w.-]+', os.fspath(model)) and path.suffix != '.py'
    return bool(is_hub_name) and path.parts[0] not in _OWN_FOLDERS and not path.parent.is_dir()
