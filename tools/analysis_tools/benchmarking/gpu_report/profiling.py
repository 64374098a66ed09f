"""How long the device works, and how many FLOPs it does."""

import json
from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry


def device_profiler(device: torch.device) -> profile:
    """On a GPU it leaves out the host's operators, whose recording would slow the launches."""
    on_gpu = device.type == 'cuda'
    return profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU])


def busy_seconds(profiler: profile, device: torch.device) -> float:
    """How long any kernel ran; on a CPU, any operator."""
    with TemporaryDirectory() as folder:
        # The trace tells kernels from copies and annotations, which `events()` mixes with them.
        profiler.export_chrome_trace(str(trace := Path(folder, 'trace.json')))
        events = json.loads(trace.read_text('utf-8', 'replace'), strict=False)['traceEvents']
    category = 'kernel' if device.type == 'cuda' else 'cpu_op'
    spans = [(e['ts'], e['ts'] + e['dur']) for e in events if e.get('cat') == category]
    return union_length(spans) / 1e6


def union_length(intervals: Iterable[tuple[float, float]]) -> float:
    total, reached = 0.0, float('-inf')
    for start, end in sorted(intervals):
        total += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return total


class FlopCount(TorchDispatchMode):
    """Counts by `FlopCounterMode`'s formulas, without its module hooks, which hold activations."""

    def __init__(self) -> None:
        super().__init__()
        self.total = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if formula := flop_registry.get(func.overloadpacket):
            self.total += formula(*args, **kwargs or {}, out_val=result)
        elif func.name() == 'bitsandbytes::gemm_4bit':  # QLoRA's forward product has no formula
            self.total += 2 * args[0].shape[-1] * result.numel()
        return result
