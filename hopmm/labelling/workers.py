"""Worker processes that are replaced when a file makes a decoder crash or hang.

PyTorch's `DataLoader` would end the whole job, and cannot tell which file was at fault.
"""

import ctypes
import signal
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from time import monotonic
from typing import Any, NamedTuple

import torch
from torch import multiprocessing

from hopmm.engine.processes import start_patient_worker
from hopmm.errors import UserError
from hopmm.utils.processes import heartbeat, share_heartbeats

_TIMEOUT = 60  # seconds without a heartbeat
_POLL_SECONDS = 0.5
_GUARD = "in a script, label under `if __name__ == '__main__':`, or use no workers"

Work = Callable[[Any], Iterable[Any]]


class Failure(NamedTuple):
    """A job that its worker did not survive."""

    job: Any
    cause: str


def run_in_workers(work: Work, shares: Sequence[Sequence[Any]]) -> Iterator[Any]:
    """Yields all that `work` yields for each job, with one worker for each share of the jobs.

    If a job kills its worker, or stops its `heartbeat`, a `Failure` follows the job's results.
    """
    workers = [_Worker(work, jobs) for jobs in shares if jobs]
    try:
        while workers:
            began = monotonic()
            wait([worker.connection for worker in workers], _POLL_SECONDS)
            waited = min(monotonic() - began, _POLL_SECONDS)  # Ctrl-Z stops the workers too
            # All the workers are answered first, so that they go on while the caller works.
            yield from [result for worker in workers for result in worker.collect(waited)]
            workers = [worker for worker in workers if worker.jobs]
    finally:
        for worker in workers:
            worker.stop()


class _Worker:
    """A process, and the jobs that it was given."""

    _process: Any
    _seen_beats: int
    _silence: float

    def __init__(self, work: Work, jobs: Sequence[Any]) -> None:
        self.work, self.jobs = work, jobs
        self._start()

    def collect(self, waited: float) -> list[Any]:
        """Returns the next result if it is ready, or a `Failure`."""
        beats, self._seen_beats = self._seen_beats, self._beats.value
        # The first beat ends the start, whose imports may be slow and are no file's fault.
        self._silence = self._silence + waited if 0 < beats == self._seen_beats else 0.0
        if self.connection.poll():
            try:
                result = self.connection.recv()
                self.connection.send(None)
            except (EOFError, OSError):  # it has ended, which is a failure if jobs are left
                self._process.join(1)
                code = self._process.exitcode or 0
                how = signal.strsignal(-code) if code < 0 else f'exit status {code}'
                if not self._beats.value:
                    raise UserError(f'a worker did not start ({how}); {_GUARD}') from None
                return self._replace(f'its decoder crashed ({how})')
            if isinstance(result, _Bug):
                raise result
            return [result]
        if self._silence > _TIMEOUT:
            return self._replace(f'its decoder hung for {_TIMEOUT} s')
        return []

    def stop(self) -> None:
        self._process.kill()
        self._process.join(1)  # a process that waits for a dead disk cannot be killed
        self.connection.close()

    def _start(self) -> None:
        self.connection, theirs = multiprocessing.Pipe()
        self._done, self._beats = (multiprocessing.RawValue(ctypes.c_uint32) for _ in range(2))
        self._seen_beats, self._silence = 0, 0.0
        arguments = self.work, self.jobs, theirs, self._done, self._beats
        self._process = multiprocessing.Process(target=_serve, args=arguments, daemon=True)
        with theirs:
            self._process.start()

    def _replace(self, cause: str) -> list[Failure]:
        """Ends the process, and gives a new one the jobs after that which has failed, if any."""
        self.stop()
        done = self._done.value
        failed, self.jobs = self.jobs[done : done + 1], self.jobs[done + 1 :]
        if self.jobs:
            self._start()
        return [Failure(job, cause) for job in failed]


class _Bug(RuntimeError):
    """An exception in a worker, with its traceback as the text."""


def _serve(work: Work, jobs: Sequence[Any], connection: Connection, done: Any, beats: Any) -> None:
    start_patient_worker(None, 0)
    torch.set_num_threads(1)
    share_heartbeats(beats)
    heartbeat()
    try:
        for job in jobs:
            for result in work(job):
                connection.send(result)
                connection.recv()  # shared memory can be fetched only from a live process
                heartbeat()
            done.value += 1
    except Exception:
        connection.send(_Bug(traceback.format_exc()))
        connection.recv()
