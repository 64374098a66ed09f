"""A data loader's workers live as long as their parent, and no longer."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable


def start_patient_worker(start: Callable[[int], None] | None, number: int) -> None:
    """A `worker_init_fn`: the worker heeds only its parent's SIGTERM, and its parent's end.

    Terminals and launchers signal every process of a job, and a worker's death would end the run
    before it saves.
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
    """PyTorch's worker notices too, but then waits for ever to hand over its last batch."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(0)
