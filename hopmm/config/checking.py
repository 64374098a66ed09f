"""Rejects unknown config keys before anything is built.

The model's parts check their own keys as they are built.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from mmengine.config import Config
from mmengine.registry import Registry
from mmengine.runner import Runner
from torch.utils.data import DataLoader

from hopmm import registry
from hopmm.config.components import arguments_of, check_keys, resolve
from hopmm.errors import UserError, import_extra, require_positive_int

_TOP_LEVEL = (arguments_of(Runner) or set()) - {'cfg', 'launcher'} | {
    'activation_checkpointing',
    'compile',
    'custom_imports',
    'defaults_of_format',
    'feature_cache',
    'find_unused_parameters',
    'model_wrapper_cfg',
    'precision',
    'sync_bn',
    'train_head',
}

# Maps a config path to its registry, and to the type that applies if the dict names none.
# `*` stands for each item of a list or a dict.
_COMPONENTS: dict[str, tuple[Registry, str | None]] = {
    'model': (registry.MODELS, None),
    'train_cfg': (registry.LOOPS, 'QATrainLoop'),
    'val_cfg': (registry.LOOPS, 'QAValLoop'),
    'test_cfg': (registry.LOOPS, 'QATestLoop'),
    'optim_wrapper.optimizer': (registry.OPTIMIZERS, None),
    'param_scheduler': (registry.PARAM_SCHEDULERS, None),
    'default_hooks.*': (registry.HOOKS, None),
    'custom_hooks': (registry.HOOKS, None),
    'log_processor': (registry.LOG_PROCESSORS, 'LogProcessor'),
    'visualizer': (registry.VISUALIZERS, 'Visualizer'),
    'visualizer.vis_backends': (registry.VISBACKENDS, None),
    'model_wrapper_cfg': (registry.MODEL_WRAPPERS, 'MMDistributedDataParallel'),
    'val_evaluator': (registry.METRICS, None),
    'test_evaluator': (registry.METRICS, None),
}
_LOADER_KEYS = (arguments_of(DataLoader) or set()) - {'shuffle'}  # the sampler shuffles
_PLAIN_KEYS: dict[str, set[str]] = {
    'custom_imports': {'imports', 'allow_failed_imports'},
    'env_cfg': {'cudnn_benchmark', 'mp_cfg', 'dist_cfg', 'resource_limit'},
    'env_cfg.dist_cfg': {'backend', 'timeout', 'patience'},
    'env_cfg.mp_cfg': {'mp_start_method', 'opencv_num_threads'},
    'feature_cache': {'max_gb', 'folder', 'on_device'},
    'optim_wrapper': {'type', 'constructor', 'optimizer', 'clip_grad', 'paramwise_cfg'},
    'optim_wrapper.clip_grad': {'type', 'max_norm', 'norm_type', 'clip_value', 'foreach'},
    'optim_wrapper.paramwise_cfg': {'custom_keys', 'bypass_duplicate', 'bias_lr_mult'}
    | {f'{kind}_decay_mult' for kind in ('bias', 'norm', 'dwconv', 'flat')},
    'optim_wrapper.paramwise_cfg.custom_keys.*': {'lr_mult', 'decay_mult'},
    'train_head': {'decode_head', 'optimizer', 'max_iters', 'dataset'},
    'randomness': {'seed', 'diff_rank_seed', 'deterministic'},
}
for _loader in ('train_dataloader', 'val_dataloader', 'test_dataloader'):
    _PLAIN_KEYS[_loader] = _LOADER_KEYS
    _COMPONENTS[f'{_loader}.sampler'] = (registry.DATA_SAMPLERS, None)
    for _dataset in ('dataset', 'dataset.dataset', 'dataset.datasets'):  # plain, repeated, mixed
        _COMPONENTS[f'{_loader}.{_dataset}'] = (registry.DATASETS, None)
        _COMPONENTS[f'{_loader}.{_dataset}.pipeline'] = (registry.TRANSFORMS, None)
_PLAIN_KEYS['train_dataloader'] = _LOADER_KEYS | {'max_tokens'}

_LOG_PACKAGES = {'TensorboardVisBackend': 'tensorboard', 'WandbVisBackend': 'wandb'}
# Keys that mmengine takes out of a dict before it calls the class.
_CONSUMED = {'priority', 'convert_to_iter_based'}


def check_top_key(key: str, where: str) -> None:
    if key not in _TOP_LEVEL:
        raise UserError(
            f'{where}: nothing takes {key!r}; the keys are {", ".join(sorted(_TOP_LEVEL))}'
        )


def check_option(cfg: Config, key: str, value: Any) -> None:
    """Refuses a `--cfg-options` key that would be merged and then never read."""
    top, *inner = key.split('.')
    check_top_key(top, f'--cfg-options {key}')
    if top == 'model' and inner[:-1] == ['hints'] and value is None:
        hints = cfg.get('model', {}).get('hints') or {}
        if inner[-1] not in hints:
            raise UserError(
                f'--cfg-options {key}: no such hint to drop; the config has '
                f'{", ".join(hints) or "none"}'
            )


def check_config(cfg: Config) -> None:
    if 'model' not in cfg:
        raise UserError(f'{cfg.filename}: the config has no `model`')
    if 'accumulative_counts' in (cfg.get('optim_wrapper') or {}):
        raise UserError(
            'optim_wrapper.accumulative_counts: set train_cfg.global_batch_size instead'
        )
    for path, keys in _PLAIN_KEYS.items():
        for where, section in _sections(cfg, path.split('.')):
            if not isinstance(section, Mapping):
                raise UserError(f'{where} must be a dict, not {section!r}')
            check_keys(section.keys(), keys, where, where)
            if section.get('persistent_workers') and not section.get('num_workers'):
                raise UserError(f'{where}.persistent_workers needs num_workers above 0')
            if 'batch_size' in section:
                require_positive_int(f'{where}.batch_size', section['batch_size'])
            if section.get('max_tokens') is not None:
                require_positive_int(f'{where}.max_tokens', section['max_tokens'])
    for _, backend in _sections(cfg, ['visualizer', 'vis_backends']):
        if isinstance(backend, Mapping) and backend.get('type') in _LOG_PACKAGES:
            import_extra(
                _LOG_PACKAGES[backend['type']], _LOG_PACKAGES[backend['type']], backend['type']
            )
    for path, (components, default_type) in _COMPONENTS.items():
        for where, section in _sections(cfg, path.split('.')):
            _check_component(components, section, where, default_type)


def _check_component(
    components: Registry, section: Any, where: str, default_type: str | Callable | None
) -> None:
    if isinstance(section, Mapping):
        if where == 'train_cfg' and 'by_epoch' in section:  # selects mmengine's own loops
            return
        section = {key: value for key, value in section.items() if key not in _CONSUMED}
        if default_type:
            section.setdefault('type', default_type)
    resolve(components, section, where)


def _sections(node: Any, path: list[str], where: str = '') -> Iterator[tuple[str, Any]]:
    """Yields the (path, value) pairs at a dotted path. A list yields each of its items."""
    if isinstance(node, list | tuple):
        for index, item in enumerate(node):
            yield from _sections(item, path, f'{where}.{index}')
    elif node is not None and not path:
        yield where.lstrip('.'), node
    elif isinstance(node, Mapping | Config):
        for key in node if path[0] == '*' else path[:1]:
            yield from _sections(node.get(key), path[1:], f'{where}.{key}')
