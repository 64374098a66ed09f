"""Describes the GPU and the software, and measures peak memory bandwidth and matmul FLOP/s."""

import os
import platform
import re
import subprocess
from collections.abc import Callable
from importlib import metadata
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention

from benchmarking.gpu_report.plan import Note
from benchmarking.timing import matmul_peak, now
from hopmm.models.runtime.precision import choose_precision
from hopmm.utils.devices import choose_attention_backends, default_device
from hopmm.version import __version__

_REPEATS = 20


def measure(note: Note, tiny: bool) -> None:
    device = default_device()
    on_gpu, precision = device.type == 'cuda', choose_precision('auto', device)
    note(device=device.type)
    if not on_gpu and not tiny:
        return
    facts = _describe_gpu(device) if on_gpu else {'Card': 'none'}
    facts |= {
        'Host': f'{os.cpu_count()} CPU cores, {platform.platform()}',
        'Python': platform.python_version(),
        'torch': torch.__version__,
        'transformers': metadata.version('transformers'),
        'hopmm': __version__,
        'Precision': precision,
    }
    dtype = torch.bfloat16 if precision == 'bf16' else torch.float32
    note(facts=facts | attention_backends(device, dtype))
    note(bandwidth=memory_bandwidth(device))
    # A GPU ends one trial in milliseconds, perhaps before its clock has risen.
    note(matmul_peak=max(matmul_peak(device, dtype) for _ in range(5 if on_gpu else 1)))


def attention_backends(device: torch.device, dtype: torch.dtype) -> dict[str, str]:
    """Names the kernels that PyTorch chooses for training, by their autograd nodes."""
    choose_attention_backends()
    query = torch.randn(1, 8, 256, 128, device=device, dtype=dtype, requires_grad=True)
    cases: dict[str, Any] = {
        'causal': {'is_causal': True},
        'masked': {'attn_mask': query.new_zeros(256, 256)},
    }
    backends = {}
    for case, options in cases.items():
        node = type(scaled_dot_product_attention(query, query, query, **options).grad_fn).__name__
        fused = re.fullmatch(r'ScaledDotProduct(\w+)Backward0', node)
        backends[f'Attention, {case}'] = fused[1] if fused else 'unfused'
    return backends


def memory_bandwidth(device: torch.device) -> float:
    """The best bytes/s of reading or of copying a buffer that is far larger than the caches."""
    source = torch.rand(2**28 if device.type == 'cuda' else 2**24, device=device)
    target = torch.empty_like(source)

    def rate(run: Callable, moved: int) -> float:
        start = now(device)
        for _ in range(_REPEATS):
            run()
        return _REPEATS * moved / (now(device) - start)

    reads = [rate(source.sum, source.nbytes) for _ in range(3)]
    copies = [rate(lambda: target.copy_(source), 2 * source.nbytes) for _ in range(3)]
    return max(reads + copies)


def _describe_gpu(device: torch.device) -> dict[str, str]:
    free, total = torch.cuda.mem_get_info(device)
    query = ['nvidia-smi', '--query-gpu=driver_version', '--format=csv,noheader']
    try:
        driver = subprocess.check_output(query, text=True, timeout=5).split()[0]
    except (OSError, subprocess.SubprocessError, IndexError):
        driver = 'unknown; nvidia-smi gave no answer'
    return {
        'Card': torch.cuda.get_device_name(device),
        'Memory': f'{total / 1e9:.1f} GB, of which {free / 1e9:.1f} GB are free',
        'Driver': driver,
        'CUDA': str(torch.version.cuda),
    }
