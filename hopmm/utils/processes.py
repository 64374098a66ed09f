"""How processes end: on a signal, at a second Ctrl-C, with their parent, or when they stall."""

import ctypes
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

# Otherwise a forked dataloader worker would also report each Ctrl-C, and one would count as two.
if sys.platform != 'win32':
    os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))


_PARENT_PID = 'HOPMM_PARENT_PID'
"""Names the process that a command must not outlive."""
_ECHO_SECONDS = 0.02
_beats = ctypes.c_uint32()


def heartbeat() -> None:
    """Shows a supervising process, if there is one, that this one is making progress."""
    _beats.value += 1


def share_heartbeats(counter: ctypes.c_uint32) -> None:
    """Counts this process's heartbeats in shared memory from now on."""
    global _beats
    _beats = counter


def can_handle_signals() -> bool:
    return threading.current_thread() is threading.main_thread()


def tied_to_this_process() -> dict[str, str]:
    """Environment variables that make a child command end when this process does."""
    return {_PARENT_PID: str(os.getpid())}


def end_with_parent() -> None:
    """Exits when the study, launcher or torchrun that started this process dies.

    They cannot forward `kill -9`, so a thread watches them.
    """
    launcher = os.getppid() if 'TORCHELASTIC_RUN_ID' in os.environ else 0
    parent = int(os.environ.pop(_PARENT_PID, launcher))
    is_child = parent == os.getppid()  # else a wrapper stands between, or the parent has just died

    def watch() -> None:
        while os.getppid() == parent if is_child else _exists(parent):
            time.sleep(0.1)
        os._exit(128 + signal.SIGKILL)

    if parent and sys.platform != 'win32':
        threading.Thread(target=watch, daemon=True).start()


class CtrlCCounter:
    """Detects a second Ctrl-C. Two signals at once count as one, as `timeout` delivers it twice."""

    def __init__(self) -> None:
        self._first_at: float | None = None

    def is_second(self) -> bool:
        """Records a SIGINT, and returns whether it is a separate press after the first."""
        now = time.monotonic()
        self._first_at = self._first_at or now
        return now - self._first_at > _ECHO_SECONDS


@contextmanager
def exiting_at_second_ctrl_c() -> Iterator[None]:
    """Exits immediately at a second Ctrl-C.

    A thread does this, as Python's signal handlers wait for a backward pass or a collective to end.
    """
    if not can_handle_signals():
        yield
        return
    reader, writer = socket.socketpair()
    writer.setblocking(False)

    def watch() -> None:
        presses = CtrlCCounter()
        with reader:
            while number := reader.recv(1):
                if number[0] == signal.SIGINT and presses.is_second():
                    os._exit(128 + signal.SIGINT)

    threading.Thread(target=watch, daemon=True).start()
    previous = signal.set_wakeup_fd(writer.fileno())
    try:
        yield
    finally:
        signal.set_wakeup_fd(previous)
        writer.close()


def _exists(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return True
