"""Other processes and their memory, which is read from Linux's /proc."""

import re
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from multiprocessing import get_context
from pathlib import Path
from typing import Any

HOPMM = [sys.executable, '-m', 'hopmm.cli']


def host_bytes(process: int | str = 'self', field: str = 'VmHWM') -> int:
    """Returns a field of a process's status, by default its peak resident memory."""
    status = Path(f'/proc/{process}/status').read_text()
    return 1024 * int(re.findall(rf'{field}:\s*(\d+)', status)[0])


def in_new_process(function: Callable, *arguments: Any) -> Any:
    """Calls a function in a process of its own, which has its own peak of memory."""
    with ProcessPoolExecutor(1, get_context('spawn')) as pool:
        return pool.submit(function, *arguments).result()


def peaks_of(command: list) -> list[int]:
    """Runs a command, and returns the peak bytes of its process and then of each child."""
    import psutil  # from the `dev` extra, which most scripts do without

    job, peaks = psutil.Popen(command, stdout=sys.stderr), {}
    while job.poll() is None:
        with suppress(psutil.Error, OSError, IndexError):  # it may just have ended
            for process in (job, *job.children()):
                peaks[process.pid] = host_bytes(process.pid)
        time.sleep(0.1)
    if job.returncode:
        sys.exit(job.returncode)
    return list(peaks.values())
