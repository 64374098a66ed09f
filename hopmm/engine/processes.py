"""The processes of a job: their group, work on rank 0 alone, dataloader workers and memory."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from datetime import timedelta
from time import monotonic
from typing import Any, TypeVar

import torch
from mmengine.dist import broadcast_object_list, is_main_process
from torch.distributed import TCPStore

from hopmm.errors import UserError
from hopmm.utils.devices import has_gpu, is_cpu_requested

_FINISHED = 2**40  # a heartbeat count that no run reaches, which marks a finished rank
_Result = TypeVar('_Result')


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
        local_rank, gpus = int(os.environ['LOCAL_RANK']), torch.cuda.device_count()
        processes = int(os.environ.get('LOCAL_WORLD_SIZE', local_rank + 1))  # only torchrun sets it
        if processes > gpus:
            raise UserError(
                f'{processes} processes for {gpus} GPU(s); start fewer, '
                'or set CUDA_VISIBLE_DEVICES= to run on CPUs'
            )
        torch.cuda.set_device(local_rank)
        backend = backend or 'nccl'
    elif backend == 'nccl' and not is_cpu_requested():
        raise UserError(
            "env_cfg.dist_cfg.backend is 'nccl', and this machine has no GPU; set "
            'CUDA_VISIBLE_DEVICES= to run on CPUs'
        )
    elif backend in (None, 'nccl'):
        backend = 'gloo'
    torch.distributed.init_process_group(backend, timeout=timedelta(seconds=timeout))


def on_main_process(function: Callable[..., _Result], *arguments: Any) -> _Result:
    """Calls `function` on rank 0 only. Every rank gets its result, or raises its `UserError`."""
    outcome: list[Any] = [None]
    if is_main_process():
        try:
            outcome[0] = function(*arguments)
        except UserError as error:
            outcome[0] = error
    broadcast_object_list(outcome)
    if isinstance(outcome[0], UserError):
        raise outcome[0]
    return outcome[0]


@contextmanager
def held_by_main_process(*locks: AbstractContextManager[None]) -> Iterator[None]:
    """Holds the locks on rank 0 for the whole job. If one is taken, every rank raises."""
    with ExitStack() as held:
        for lock in locks:
            on_main_process(held.enter_context, lock)
        yield


def start_patient_worker(start: Callable[[int], None] | None, number: int) -> None:
    """A `worker_init_fn` that makes the worker exit only with its parent, or at its SIGTERM.

    Terminals and launchers signal every process of a job. If a worker died of that signal, the run
    would end before it saved a checkpoint.
    """
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if hasattr(signal, 'sigwaitinfo'):
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=_exit_at_parents_sigterm, daemon=True).start()
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    if start is not None:
        start(number)


def peak_host_bytes() -> int:
    """Returns this process's peak resident memory, or 0 on Windows, which lacks `resource`."""
    if sys.platform == 'win32':
        return 0
    import resource

    unit = 1 if sys.platform == 'darwin' else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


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
        with suppress(RuntimeError):  # under srun, the store ends with rank 0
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


def _exit_at_parents_sigterm() -> None:
    while signal.sigwaitinfo([signal.SIGTERM]).si_pid != os.getppid():
        pass
    os._exit(0)


def _exit_with_parent() -> None:
    """Exits when the parent does. PyTorch's own worker would hang on sending its last batch."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(0)
