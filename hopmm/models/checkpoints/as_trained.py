"""Gives a checkpoint the model config that it was trained with, bar a user's overrides."""

import json
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from mmengine.config import Config

from hopmm.config.loading import as_written, overridden_keys
from hopmm.config.migrations import stored_qwen3_vl_parts
from hopmm.errors import UserError
from hopmm.models.checkpoints.exported import is_export
from hopmm.models.checkpoints.folder import LAST_CHECKPOINT, Checkpoint
from hopmm.models.checkpoints.peft_folder import is_peft_folder
from hopmm.models.checkpoints.settings import changes_between

_UNSET: Any = object()
# How a model runs on this machine, which does not change its answers.
_RUNTIME_KEYS = ('attention', 'recompute', 'max_length', 'allow_mismatch')
_EXPORT_SETTINGS = (
    'video',
    'video_input',
    'max_visual_tokens',
    'processor',
    'frame_label',
    'list_choices',
    'max_new_tokens',
    'reducer',
)


def model_as_trained(checkpoint: Checkpoint, cfg: Config) -> dict[str, Any]:
    """Returns the checkpoint's model config, with the changes made to `cfg` since it was read."""
    now = cfg.to_dict()['model']
    trained = checkpoint.trusted_config().get('model', now)
    named = [key for key in overridden_keys(cfg) if key.startswith('model.')]
    if not is_export(checkpoint.folder):
        written = as_written(cfg).get('model')
        if parts := stored_qwen3_vl_parts(now, trained):
            written = written and {**written, **stored_qwen3_vl_parts(written, trained)}
            now = {k: v for k, v in (now | parts).items() if k in trained or v is not None}
        return _merge(trained, written, now, 'model', named)
    for key in named:
        if key.split('.')[1] not in (*_EXPORT_SETTINGS, 'base'):
            raise UserError(f'{key}: {checkpoint.folder} is an export, and has its own parts')
    own = {
        key: now[key]
        for key in _EXPORT_SETTINGS
        if any(f'{n}.'.startswith(f'model.{key}.') for n in named)
    }
    return _merge(trained, trained | own, trained | own, 'model', named)


def starting_model(cfg: Config) -> Mapping:
    """Returns the model config of the checkpoint that a run loads or resumes, or an empty one."""
    resumes = cfg.get('resume') and Path(cfg.get('work_dir') or '', LAST_CHECKPOINT).is_file()
    start = cfg.get('load_from') or (resumes and cfg.work_dir)
    if not start or is_peft_folder(start):
        return {}
    return Checkpoint.open(start).meta.get('config', {}).get('model', {})


def _merge(trained: Any, written: Any, now: Any, key: str, named: Collection[str]) -> Any:
    are_dicts = isinstance(now, Mapping) and isinstance(written, Mapping)
    if isinstance(now, Mapping) and isinstance(trained, Mapping) and _have_one_type(trained, now):
        written = written if are_dicts else {}
        merged = {}
        for text, name in {str(name): name for name in [*trained, *now]}.items():  # JSON has no int
            read, own = written.get(name, _UNSET), now.get(name, _UNSET)
            merged[name] = _merge(trained.get(text, _UNSET), read, own, f'{key}.{name}', named)
        return {name: value for name, value in merged.items() if value is not _UNSET}
    is_named = any(f'{each}.'.startswith(f'{key}.') for each in named)
    is_same = json.dumps(now, default=str) == json.dumps(trained, default=str)  # keeps tuples
    if is_same or is_named or (written != now and not are_dicts):
        return now
    name = key.rpartition('.')[2]
    if name == 'max_new_tokens' and _UNSET not in (trained, now):
        return max(trained, now)  # so that neither cuts the other's answers short
    is_runtime = name in _RUNTIME_KEYS and now is not _UNSET
    has_moved = name in ('pretrained', 'base') and _has_moved(trained, now)
    return now if is_runtime or has_moved or name == 'type' else trained


def _have_one_type(trained: Mapping, now: Mapping) -> bool:
    return not changes_between({'type': trained.get('type', '')}, {'type': now.get('type', '')}, '')


def _has_moved(trained: Any, now: Any) -> bool:
    """Whether the config knows better where weights are. Loading checks that they are the same."""
    if not (isinstance(trained, str) and isinstance(now, str)) or os.path.exists(trained):
        return False
    return os.path.exists(now) or os.path.isabs(trained)
