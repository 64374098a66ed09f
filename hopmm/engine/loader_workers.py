"""Ties the lifetime of dataloader workers to that of their parent process."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable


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


def _exit_at_parents_sigterm() -> None:
    while signal.sigwaitinfo([signal.SIGTERM]).si_pid != os.getppid():
        pass
    os._exit(0)


def _exit_with_parent() -> None:
    """Exits when the parent does. PyTorch's own worker would hang on sending its last batch."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(0)
