"""A job's setting on this machine, and whether its model fits the card."""

from typing import Any

import torch

from benchmarking.gpu_report.plan import Note
from benchmarking.setting import Setting
from hopmm.analysis.memory import estimate_memory
from hopmm.config.loading import load_config
from hopmm.engine.host_memory import peak_host_bytes
from hopmm.models.runtime import MemoryFeatureCache
from hopmm.models.runtime.precision import choose_precision
from hopmm.models.tiny import shrink
from hopmm.structures import Sample
from hopmm.utils.devices import default_device


def setting_for(config: str, tiny: bool, **work: int) -> Setting:
    cfg, device = load_config(config), default_device()
    if tiny:
        cfg.model = shrink(cfg.model)
    precision = choose_precision(cfg.get('precision', 'auto'), device)
    return Setting(cfg, device, precision, random=True, **work)


def training_bytes(setting: Setting, hollow: Any, sample: Sample, rows: int) -> float:
    """The dry run's estimate for one process, without CUDA's context."""
    hollow.feature_cache, on_gpu = MemoryFeatureCache(), setting.device.type == 'cuda'
    program = 0 if on_gpu else peak_host_bytes()
    return program + sum(
        estimate_memory(hollow, sample, rows, 1, False, setting.precision, on_gpu).values()
    )


def check_fit(note: Note, device: torch.device, estimate: float) -> bool:
    """Whether the estimate fits the GPU's free memory. If not, the job is noted as skipped."""
    note(estimate=estimate)
    if device.type == 'cuda' and estimate > (free := torch.cuda.mem_get_info(device)[0]):
        sizes = f'{estimate / 1e9:.1f} GB, with {free / 1e9:.1f} GB free'
        note(skipped=f'does not fit this card by the estimate: {sizes}')
        return False
    return True
