"""Runs hopmm commands in parallel, each on its own GPUs or CPU threads."""

import os
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from hopmm.errors import Terminated, UserError
from hopmm.utils.devices import has_gpu
from hopmm.utils.processes import can_handle_signals, tied_to_this_process

if sys.platform != 'win32':
    import fcntl

Job = Generator[tuple[Sequence[str], Path | None], int, None]
"""Yields each command's arguments and its log file, if any, and is sent its exit status."""


@dataclass(frozen=True)
class Worker:
    processes: int
    environment: dict[str, str]

    def start(self, arguments: Sequence[str], log: Path | None) -> subprocess.Popen:
        """Starts a command. Without a `log`, only its stderr is shown."""
        launcher = ['-m', 'hopmm.cli.launch', '--standalone', '--local-addr=127.0.0.1']
        launcher += [f'--nproc-per-node={self.processes}']
        with log.open('ab') if log else nullcontext() as output:
            if output:
                fcntl.flock(output, fcntl.LOCK_SH)  # the command holds it for as long as it runs
            return subprocess.Popen(
                [sys.executable, *launcher * (self.processes > 1), '-m', 'hopmm.cli', *arguments],
                env={**os.environ, **self.environment, **tied_to_this_process()},
                stdin=subprocess.DEVNULL,
                stdout=output or subprocess.DEVNULL,
                stderr=output,
                start_new_session=True,  # so that Ctrl-C reaches it as SIGTERM, on which it saves
            )


def is_in_use(log: Path) -> bool:
    """Whether a command that was started with this log is still running."""
    try:
        with log.open('rb') as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False


def visible_gpus() -> list[str]:
    if not has_gpu():
        return []
    count, named = torch.cuda.device_count(), os.environ.get('CUDA_VISIBLE_DEVICES')
    return named.split(',')[:count] if named else list(map(str, range(count)))


def share_out(gpus: Sequence[str], processes: int, jobs: int | None) -> list[Worker]:
    """Divides the GPUs among `jobs` workers.

    By default there are as many workers as the GPUs allow, or one on a CPU. Any more share GPUs.
    """
    if gpus and len(gpus) < processes:
        raise UserError(
            f'each run takes {processes} GPUs, and there are {len(gpus)}; set --processes'
        )
    groups = [gpus[n : n + processes] for n in range(0, len(gpus) - processes + 1, processes)]
    jobs = jobs or len(groups) or 1
    threads = {'OMP_NUM_THREADS': str(max(torch.get_num_threads() // (jobs * processes), 1))}
    devices = [{'CUDA_VISIBLE_DEVICES': ','.join(group)} for group in groups] or [{}]
    return [Worker(processes, threads | devices[n % len(devices)]) for n in range(jobs)]


def work_through(jobs: Iterable[Job], workers: Sequence[Worker], stopped: str) -> None:
    """Runs the jobs in order on the workers.

    On a signal, it waits for the running ones to save, and then ends with the message `stopped`.
    """
    waiting = deque(jobs)
    busy: dict[int, tuple[Job, subprocess.Popen]] = {}

    def advance(number: int, job: Job, status: Any) -> None:
        try:
            busy[number] = job, workers[number].start(*job.send(status))
        except StopIteration:
            busy.pop(number, None)

    with _noting_stops() as stops:
        try:
            while (waiting or busy) and not stops:
                for number in range(len(workers)):
                    if number not in busy and waiting:
                        advance(number, waiting.popleft(), None)
                    elif number in busy and (status := busy[number][1].poll()) is not None:
                        advance(number, busy[number][0], status)
                time.sleep(0.2)
        finally:
            for _, process in busy.values():
                process.terminate()
            for _, process in busy.values():
                process.wait()
    if stops:
        raise Terminated(stopped)


@contextmanager
def _noting_stops() -> Iterator[list[int]]:
    """Collects stop signals in a list instead of exiting, so that child processes can save."""
    stops: list[int] = []

    def note(number: int, _: Any) -> None:
        stops.append(number)

    names = ('SIGINT', 'SIGTERM', 'SIGHUP') if can_handle_signals() else ()
    kinds = [kind for kind in signal.Signals if kind.name in names]
    heeded = [kind for kind in kinds if signal.getsignal(kind) != signal.SIG_IGN]  # as under nohup
    previous = {kind: signal.signal(kind, note) for kind in heeded}
    try:
        yield stops
    finally:
        for kind, handler in previous.items():
            signal.signal(kind, handler)
