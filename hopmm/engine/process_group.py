"""Joins torchrun's process group, and detects ranks that have died."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from time import monotonic
from typing import Any

import torch
from torch.distributed import TCPStore

from hopmm.errors import UserError
from hopmm.utils.devices import has_gpu, is_cpu_requested

_FINISHED = 2**40  # a heartbeat count that no run reaches, which marks a finished rank


@contextmanager
def launched(patience: float = 600, **options: Any) -> Iterator[None]:
    """Joins torchrun's process group, if there is one, and destroys it on a clean exit."""
    if 'LOCAL_RANK' not in os.environ or torch.distributed.is_initialized():
        yield
        return
    join_process_group(**options)
    with _heartbeat(patience):
        yield
    torch.distributed.destroy_process_group()


def join_process_group(backend: str | None = None, timeout: float = 7200, **_: Any) -> None:
    """Initialises the process group on GPUs or CPUs. mmengine's own launcher needs a GPU.

    The timeout is long because the other ranks wait while rank 0 scores or saves.
    """
    if has_gpu():
        processes, gpus = int(os.environ['LOCAL_WORLD_SIZE']), torch.cuda.device_count()
        if processes > gpus:
            raise UserError(
                f'{processes} processes for {gpus} GPU(s); start fewer, '
                'or set CUDA_VISIBLE_DEVICES= to run on CPUs'
            )
        torch.cuda.set_device(int(os.environ['LOCAL_RANK']))
        backend = backend or 'nccl'
    elif backend == 'nccl' and not is_cpu_requested():
        raise UserError(
            "env_cfg.dist_cfg.backend is 'nccl', and this machine has no GPU; set "
            'CUDA_VISIBLE_DEVICES= to run on CPUs'
        )
    elif backend in (None, 'nccl'):
        backend = 'gloo'
    torch.distributed.init_process_group(backend, timeout=timedelta(seconds=timeout))


@contextmanager
def _heartbeat(patience: float) -> Iterator[None]:
    """Exits if another rank sends no heartbeat for `patience` seconds.

    When a rank fails, torchrun ends only that node's processes. The other nodes would wait for the
    whole timeout.
    """
    store = TCPStore(os.environ['MASTER_ADDR'], int(os.environ['MASTER_PORT']))
    rank, ended = torch.distributed.get_rank(), threading.Event()
    thread = threading.Thread(target=_beat, args=(store, rank, patience, ended), daemon=True)
    thread.start()
    try:
        yield
        store.add(f'heartbeat/{rank}', _FINISHED)
    finally:
        ended.set()
        thread.join()


def _beat(store: TCPStore, rank: int, patience: float, ended: threading.Event) -> None:
    heard = dict.fromkeys(range(torch.distributed.get_world_size()), (0, monotonic()))
    while not ended.wait(min(patience / 5, 10)):
        for other, (last, when) in heard.items():
            try:
                beats = store.add(f'heartbeat/{other}', int(other == rank))
            except RuntimeError:  # the first node, which keeps the store, is gone
                other, beats = 0, last if last < _FINISHED else 0
            if beats != last or beats >= _FINISHED:
                heard[other] = beats, monotonic()
            elif monotonic() - when > patience:
                message = f'process {other} has been silent for {patience:g} s; ending the job'
                print(f'hopmm: error: {message}', file=sys.stderr, flush=True)
                os._exit(1)  # the main thread may be inside a collective, which nothing interrupts
