"""What the GPU report's jobs measure: the card, the CUDA tests, speed, and a recipe's steps."""

import json
import os
import platform
import re
import subprocess
from collections.abc import Callable, Generator, Iterable, Iterator
from functools import partial
from importlib import metadata
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter
from timeit import repeat
from typing import Any

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.profiler import ProfilerActivity, profile
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from benchmarking import answering, training
from benchmarking.gpu_jobs import ROOT, Note
from benchmarking.inputs import ANSWER, FULL_HD, QUESTION, write_noise_table
from benchmarking.setting import Setting
from benchmarking.timing import matmul_peak, now, peak_bytes
from hopmm.analysis.hollow import build_hollow
from hopmm.analysis.memory import estimate_memory
from hopmm.config.loading import load_config
from hopmm.errors import UserError
from hopmm.models.runtime import MemoryFeatureCache
from hopmm.models.runtime.precision import choose_precision
from hopmm.models.tiny import shrink
from hopmm.structures import Frame, Sample
from hopmm.utils.devices import choose_attention_backends, default_device
from hopmm.version import __version__

_REPEATS = 20  # of a pass over memory
_PASSES = 2  # micro-batches; the second, like any later one, runs with gradients already in memory
_STEPS = 64  # more than are run, so that the loader's workers never fall idle
_PREFETCH = 2  # batches for each worker, by DataLoader's default


def card(note: Note, tiny: bool) -> None:
    """Describes the GPU and the software, and measures peak bandwidth and matmul FLOP/s."""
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
    note(facts=facts | _attention_backends(device, dtype))
    note(bandwidth=_memory_bandwidth(device))
    # A GPU ends one trial in milliseconds, perhaps before its clock has risen.
    note(matmul_peak=max(matmul_peak(device, dtype) for _ in range(5 if on_gpu else 1)))


def cuda_tests(note: Note, tiny: bool) -> None:
    """Runs the tests that need one GPU: those with a `skipif` whose reason has the word GPU."""
    import pytest

    os.chdir(ROOT)
    # Collecting the whole suite would import every extra.
    files = [
        str(file)
        for file in sorted(ROOT.glob('tests/**/test_*.py'))
        if re.search('cuda|gpu', file.read_text('utf-8'), re.IGNORECASE)
    ]
    if not files:
        raise UserError(f'{ROOT} has no tests; run the report from a clone of hopmm')
    options = ['-q', '--tb=short', '-p', 'no:cacheprovider', '--continue-on-collection-errors']
    if status := pytest.main([*options, *files], [_CudaTests(note)]):
        note(failed=f'pytest ended with status {int(status)}')


def speed(
    note: Note, tiny: bool, config: str, peer: str, compile: bool = False, **work: Any
) -> None:
    """Times hopmm beside a peer. `work` has fields of `Setting`."""
    setting = _setting_for(config, tiny, **work | ({'rounds': 1} if tiny else {}))
    if compile:  # a rehearsal on a CPU only traces, as generating code takes minutes there
        only_traces = tiny and setting.device.type == 'cpu'
        setting.cfg.compile = {'backend': 'aot_eager'} if only_traces else True
    hollow, size = build_hollow(setting.model_cfg()), setting.dtype.itemsize
    compare: Callable
    if peer == 'generate':  # the peer shares the LLM, and has a tower of its own
        estimate: float = size * (_count(hollow) + _count(hollow.encoder))
        compare = answering.against_transformers
    elif peer == 'unquantized':
        estimate, compare = 2 * size * _count(hollow), answering.against_unquantized
    else:  # the questions share their clip's prefill
        estimate = _training_bytes(setting, hollow, setting.clip(0)[0], 1)
        compare = partial(training.against_a_trainer, name=peer)
    if not check_fit(note, setting.device, estimate):
        return
    theirs, ours = compare(setting).values()
    note(peer_seconds=median(theirs.seconds), seconds=median(ours.seconds))
    note(least=min(ours.seconds), most=max(ours.seconds))
    if peer == 'generate':
        note(
            token_bytes=size * weights_read_per_token(hollow.llm.lm.model),
            token_seconds=ours.stage('decoding') / (setting.tokens - 1),
            peer_token_seconds=theirs.stage('decoding') / (setting.tokens - 1),
        )


def recipe(note: Note, tiny: bool, config: str, frames: int) -> None:
    """Trains a recipe for a few steps: its memory, the device's busy time, and its FLOPs."""
    setting, frames = _setting_for(config, tiny), min(frames, 2) if tiny else frames
    size = 1 if tiny else setting.cfg.train_dataloader.get('batch_size', 1)
    samples = min(_PASSES * size, setting.cfg.train_cfg.global_batch_size)
    note(frames=frames, batch_size=size, samples=samples)

    width, height = (256, 144) if tiny else FULL_HD  # a tiny base still takes every patch
    blank = np.zeros((height, width, 3), np.uint8)
    sample = Sample(QUESTION, [Frame(blank, time) for time in range(frames)], [ANSWER])
    estimate = _training_bytes(setting, build_hollow(setting.model_cfg()), sample, size)
    if not check_fit(note, setting.device, estimate):
        return
    table = write_noise_table(Path.cwd(), _STEPS, samples, frames, (width, height))
    sampler = {'type': 'GlobalBatchSampler', 'shuffle': False}
    runner = training.build_runner(setting, table, samples, batch_size=size, sampler=sampler)
    watch = _watch(note, setting, 0 if tiny else 2)
    training.train(runner, lambda: next(watch, True))


def check_fit(note: Note, device: torch.device, estimate: float) -> bool:
    """Whether the estimate fits the GPU's free memory. If not, the job is noted as skipped."""
    note(estimate=estimate)
    if device.type == 'cuda' and estimate > (free := torch.cuda.mem_get_info(device)[0]):
        sizes = f'{estimate / 1e9:.1f} GB, with {free / 1e9:.1f} GB free'
        note(skipped=f'does not fit this card by the estimate: {sizes}')
        return False
    return True


def weights_read_per_token(lm: Any) -> int:
    """Counts the weights read in a decoding step. Input embeddings count only if they are tied."""
    embeddings = lm.get_input_embeddings().weight
    return _count(lm) - (0 if lm.config.tie_word_embeddings else embeddings.numel())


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


class _CudaTests:
    """A pytest plugin that selects the CUDA tests, and notes each one's outcome as it comes."""

    def __init__(self, note: Note) -> None:
        self.note = note
        self.outcomes: dict[str, str] = {}

    def pytest_collection_modifyitems(self, items: list[Any]) -> None:
        items[:] = [
            item for item in items if any(map(_asks_for_a_gpu, item.iter_markers('skipif')))
        ]
        self.outcomes |= {item.nodeid: 'not reached' for item in items}
        self.note(tests=self.outcomes)

    def pytest_collectreport(self, report: Any) -> None:
        if report.failed:
            self.outcomes[report.nodeid] = 'failed to import'

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.when == 'call' or not report.passed:
            self.outcomes[report.nodeid] = report.outcome
            self.note(tests=self.outcomes)


def _asks_for_a_gpu(mark: Any) -> bool:
    return bool(re.search(r'\bGPU\b', mark.kwargs.get('reason', '')))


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


def _attention_backends(device: torch.device, dtype: torch.dtype) -> dict[str, str]:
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


def _memory_bandwidth(device: torch.device) -> float:
    """The best bytes/s of reading or of copying a buffer that is far larger than the caches."""
    source = torch.rand(2**28 if device.type == 'cuda' else 2**24, device=device)
    target = torch.empty_like(source)
    read, copy = (
        min(repeat(run, timer=now, repeat=3, number=_REPEATS)) / _REPEATS
        for run in (source.sum, partial(target.copy_, source))
    )
    return source.nbytes * max(1 / read, 2 / copy)


def _setting_for(config: str, tiny: bool, **work: Any) -> Setting:
    cfg = load_config(config)
    if tiny:
        cfg.model = shrink(cfg.model)
    return Setting(cfg, random=True, **work)


def _count(module: Any) -> int:
    return sum(weight.numel() for weight in module.parameters())


def _training_bytes(setting: Setting, hollow: Any, sample: Sample, rows: int) -> float:
    """The dry run's estimate for one process, without CUDA's context."""
    hollow.feature_cache, on_gpu = MemoryFeatureCache(), setting.device.type == 'cuda'
    program = 0 if on_gpu else peak_bytes()
    return program + sum(
        estimate_memory(hollow, sample, rows, 1, False, setting.precision, on_gpu).values()
    )


def _watch(note: Note, setting: Setting, seconds: float) -> Iterator[None]:
    """Measures the steps after the first, which is not timed. Each `yield` lets one step run."""
    on_gpu = setting.device.type == 'cuda'
    # Until the batches that were loaded during the first step are used up.
    yield from _steps(1, _PREFETCH * setting.loader_workers, 2 * seconds)
    _, step_seconds = yield from _steps(2, 8, seconds)
    reserved = torch.cuda.max_memory_reserved() if on_gpu else peak_bytes()
    note(step_seconds=step_seconds, allocated=peak_bytes(), reserved=reserved)

    # On a GPU the host's operators are left out, since recording them would slow the launches.
    with profile(
        activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]
    ) as profiler:
        count, profiled_seconds = yield from _steps(2, 4, seconds)
    if busy := busy_seconds(profiler, setting.device):
        note(profiled_seconds=profiled_seconds, busy_seconds=busy / count)
    else:
        note(failed='the profiler saw no kernels; CUPTI is missing or not permitted')

    with FlopCount() as flops:
        yield
    note(flops=flops.total)


def _steps(least: int, most: int, seconds: float) -> Generator[None, None, tuple[int, float]]:
    """Lets steps run for about `seconds`, and returns their number and mean time.

    It synchronises only before the first and after the last.
    """
    count, start = 0, now()
    while count < least or (count < most and perf_counter() - start < seconds):
        yield
        count += 1
    return count, (now() - start) / count
