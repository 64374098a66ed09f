"""SIGTERM, as schedulers send before they take a machine away: save, then exit."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from mmengine.dist import all_reduce
from mmengine.hooks import Hook

from hopmm.engine.resuming import resumes_in_mid_epoch
from hopmm.errors import Terminated
from hopmm.registry import HOOKS


@HOOKS.register_module()
class StopHook(Hook):
    """Ends training before the next step once any process has had SIGTERM."""

    priority = 'HIGHEST'

    def __init__(self) -> None:
        self.is_listening = self.is_asked = False

    @contextmanager
    def listening(self) -> Iterator[None]:
        if (
            threading.current_thread() is not threading.main_thread()
        ):  # which alone may set handlers
            yield
            return
        previous = signal.getsignal(signal.SIGTERM)
        try:
            self.is_listening = True
            yield
        finally:
            self.is_listening = False
            signal.signal(signal.SIGTERM, previous or signal.SIG_DFL)

    def before_train_iter(self, runner: Any, *args: Any, **kwargs: Any) -> None:
        # Not before the first step: until then there is nothing to lose.
        if self.is_listening and resumes_in_mid_epoch(runner.train_loop):
            signal.signal(signal.SIGTERM, self._note)
        self.stop_if_asked(runner)

    def stop_if_asked(self, runner: Any) -> None:
        """All processes call it."""
        if self.is_listening:
            asked = torch.tensor(int(self.is_asked), device=runner.device)
            all_reduce(asked)
            if asked:
                runner.call_hook('after_train')  # which saves
                raise Terminated(
                    f'stopped by SIGTERM after step {runner.iter}; go on with --resume'
                )

    def _note(self, *_: Any) -> None:
        self.is_asked = True


def start_patient_worker(start: Callable[[int], None] | None, number: int) -> None:
    """A loader's worker that heeds only its parent's SIGTERM.

    Launchers signal every process of a job, and a worker's death would end the run before it saves.
    """

    def wait_for_the_parent() -> None:
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != os.getppid():
            pass
        os._exit(0)

    if hasattr(signal, 'sigwaitinfo'):
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=wait_for_the_parent, daemon=True).start()
    if start is not None:
        start(number)
