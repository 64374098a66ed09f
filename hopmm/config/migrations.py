"""Keeps a stored run on the defaults and the parts that it began with."""

from collections.abc import Mapping, MutableMapping
from typing import Any

from hopmm.config.components import dataset_configs

TRAINING_KEYS = ('freeze', 'freeze_embeddings', 'lora', 'quantize', 'recompute', 'attention')
"""The keys of a part that say how it is trained and run, and not what it is."""
SEPARATE_IMAGES = {'video_input': False, 'max_visual_tokens': 0}
"""How a base read a clip up to format 2."""
_QWEN3_VL_PIXELS = {'min_pixels': ('shortest_edge', 2**16), 'max_pixels': ('longest_edge', 2**19)}


def keep_defaults_of_format(version: int | None, cfg: MutableMapping[str, Any]) -> None:
    """Writes out the defaults of an earlier format of checkpoints, exports and studies.

    It also sets `defaults_of_format`, so that a resumed run's later checkpoints keep them too.
    """
    if version in (1, 2):
        cfg['defaults_of_format'] = version = min(version, cfg.get('defaults_of_format') or version)
        _keep_defaults_of_format_2(cfg)
    if version == 1:
        _keep_defaults_of_format_1(cfg)


def _keep_defaults_of_format_2(cfg: MutableMapping[str, Any]) -> None:
    model, loader = cfg.get('model') or {}, cfg.get('train_dataloader') or {}
    if 'llm' in model or 'base' in model:
        model['frame_label'] = model.get('frame_label') or ''
    if model.get('base'):
        model.update({key: value for key, value in SEPARATE_IMAGES.items() if key not in model})
    if loader.pop('max_tokens', None):
        loader.setdefault('batch_size', 1)
    if (loader.get('sampler') or {}).get('type') == 'MixedClipSampler':
        del loader['sampler']
    for dataset in dataset_configs(loader.get('dataset')):
        if dataset.get('type') == 'QADataset':
            dataset.setdefault('balance', False)


def _keep_defaults_of_format_1(cfg: MutableMapping[str, Any]) -> None:
    model = cfg.get('model') or {}
    if 'llm' in model or 'base' in model:
        model.setdefault('list_choices', False)
    for hint in (model.get('hints') or {}).values():
        if _is_scene_words(hint):
            hint.setdefault('wording', 1)
    for stage in ('train', 'val', 'test'):
        for dataset in dataset_configs(cfg.get(f'{stage}_dataloader')):
            if 'share' in dataset or 'without_share' in dataset:
                dataset.setdefault('share_by', 'clip')
            if dataset.get('type') in ('QADataset', 'ClipDataset'):
                dataset.setdefault('model_labels', True)
    hook = (cfg.get('default_hooks') or {}).get('checkpoint') or {}
    if hook.get('save_best') == 'auto':
        hook['save_best'] = 'accuracy'
    for loop in (cfg.get('val_cfg'), cfg.get('test_cfg')):
        if loop is not None and loop.get('type', 'QAValLoop') in ('QAValLoop', 'QATestLoop'):
            loop.setdefault('choices', False)


def stored_qwen3_vl_parts(model: Mapping, stored: Mapping) -> dict[str, Any]:
    """Returns the keys that put a config's `model` back on the parts of a stored Qwen3-VL.

    The shipped configs name a `base` where they named three parts. Such a model fuses, words its
    prompt and names its tensors differently. For any other stored model, there are no keys.
    """
    if not (model.get('base') and str((stored.get('llm') or {}).get('type')).endswith('Qwen3VLLM')):
        return {}
    parts = {key: _without_training_keys(stored[key]) for key in ('encoder', 'adapter', 'llm')}
    if parts['llm'].get('pretrained'):  # a tiny model's weights and sizes are its own
        for part in parts.values():
            part['pretrained'] = model['base']
        size = (model.get('processor') or {}).get('size') or {}
        for key, (edge, default) in _QWEN3_VL_PIXELS.items():
            if edge in size and size[edge] != parts['encoder'].get(key, default):
                parts['encoder'][key] = size[edge]
    parts = {key: {**part, **(model.get(key) or {})} for key, part in parts.items()}
    return {'base': None, 'processor': None, **parts}


def _without_training_keys(part: Mapping) -> dict[str, Any]:
    return {key: value for key, value in part.items() if key not in TRAINING_KEYS or not value}


def _is_scene_words(hint: Mapping | None) -> bool:
    """Judges by the config's shape, since a subclass's plugin is not imported yet."""
    sources = (hint or {}).get('sources')
    parts = sources.values() if isinstance(sources, Mapping) else ()
    return any(isinstance(part, Mapping) and 'type' in part for part in parts)
