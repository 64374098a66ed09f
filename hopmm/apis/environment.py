"""What `hopmm env` reports. It also works where OpenCV or mmcv is broken."""

import os
import platform
from importlib import import_module, metadata
from shutil import which

import torch
from torch.distributed import fsdp

from hopmm.errors import UserError, first_line
from hopmm.utils.devices import default_device
from hopmm.version import __version__

_CORE = ('torch', 'transformers', 'mmengine', 'mmdet', 'mmsegmentation', 'mmpretrain')
_EXTRAS = {
    'captions': ['pycocoevalcap'],
    'engine': ['aiohttp', 'pybase64'],
    'lora': ['peft', 'bitsandbytes'],
    'quantize': ['torchao'],
    'serve': ['fastapi', 'prometheus-client', 'uvicorn'],
    'tables': ['openpyxl', 'pyarrow'],
    'ui': ['gradio'],
    'video': ['av'],
}
_KERNELS = {
    'flash-linear-attention': 'on a GPU, Qwen3.5 is much slower without it',
    'causal-conv1d': 'on a GPU, Qwen3.5 is much slower without it',
    'flash-attn': "attention='flash_attention_2' needs it",
}


def describe_environment() -> dict[str, str]:
    report = {'hopmm': __version__, 'Python': f'{platform.python_version()}, {platform.platform()}'}
    report |= {name: _version(name) or 'not installed' for name in _CORE}
    report['mmcv'] = _describe_mmcv()
    report |= {f'extra {extra}': _describe_extra(extra, names) for extra, names in _EXTRAS.items()}
    report['Java'] = which('java') or 'not found; METEOR and SPICE need it'
    for kernel, use in _KERNELS.items():
        report[f'kernel {kernel}'] = _version(kernel) or f'not installed; {use}'
    report |= _describe_engines()
    try:
        return report | _describe_devices() | _describe_plugins()
    except UserError as error:  # both need OpenCV
        return report | {'Fault': str(error)}


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _describe_extra(extra: str, packages: list[str]) -> str:
    if all(map(_version, packages)):
        return ', '.join(f'{name} {_version(name)}' for name in packages)
    return f'not installed; in hopmm\'s folder, run: pip install ".[{extra}]"'


def _describe_mmcv() -> str:
    full, lite = _version('mmcv'), _version('mmcv-lite')
    try:
        compiled = getattr(import_module('mmcv._ext'), '__file__', None)
        ops = 'with compiled ops' if compiled else 'without compiled ops'
    except ImportError as error:
        ops = f'whose compiled ops fail ({first_line(error)})' if full else 'without compiled ops'
    if full and lite and full != lite:
        return (
            f'mmcv {full} and mmcv-lite {lite} share one folder, {ops}; run: pip uninstall -y '
            f'mmcv mmcv-lite, then install mmcv {lite} and mmcv-lite=={lite}'
        )
    return f'{full or lite}, {ops}' if full or lite else 'not installed'


def _describe_engines() -> dict[str, str]:
    has_gpus, dist = torch.cuda.is_available(), torch.distributed
    backend = 'nccl' if has_gpus else 'gloo'
    ddp = f'yes, over {backend}' if dist.is_backend_available(backend) else f'no; no {backend}'
    shards = hasattr(fsdp.FSDPModule, 'set_reshard_after_forward')
    return {
        'engine DDP': ddp,
        'engine FSDP2': ddp if shards else 'no; it needs torch 2.8',
        'engine xtuner': _describe_extra('xtuner', ['xtuner', 'deepspeed']),
    }


def _describe_devices() -> dict[str, str]:
    import_module('hopmm.registry')
    from hopmm.models.runtime.precision import choose_precision

    names = {'cpu': f'{os.cpu_count()} cores'}
    try:
        gpus = torch.cuda.device_count() if default_device().type == 'cuda' else 0
    except UserError as error:
        return {'device cpu': names['cpu'], 'device cuda': str(error)}
    for index in range(gpus):
        card = torch.cuda.get_device_properties(index)
        names[f'cuda:{index}'] = f'{card.name}, {card.total_memory / 1e9:.0f} GB'
    return {
        f'device {device}': f'{name}; runs in {choose_precision("auto", torch.device(device))}'
        for device, name in names.items()
    }


def _describe_plugins() -> dict[str, str]:
    from hopmm.config.plugins import import_installed_plugins

    return {
        f'plugin {package}': f'does not import: {fault}' if fault else str(_version(package))
        for package, fault in import_installed_plugins().items()
    }
