"""Saves a checkpoint and exits on Ctrl-C, or on the SIGTERM of a scheduler's pre-emption."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from mmengine.dist import all_reduce, is_main_process
from mmengine.hooks import Hook

from hopmm.engine.resuming import resumes_in_mid_epoch
from hopmm.errors import Interrupted, Terminated
from hopmm.registry import HOOKS
from hopmm.utils.processes import CtrlCCounter, can_handle_signals


@HOOKS.register_module()
class StopHook(Hook):
    """Stops training before the next step, once any rank has received SIGTERM or Ctrl-C.

    The runner registers this hook by default. It calls the `after_train` hooks first, so that
    `CheckpointHook` saves a checkpoint to resume from.
    """

    priority = 'HIGHEST'

    def __init__(self) -> None:
        self.is_listening = self.is_asked = self._is_ctrl_c = False
        self._presses = CtrlCCounter()

    @contextmanager
    def listening(self) -> Iterator[None]:
        if not can_handle_signals():
            yield
            return
        previous = {kind: signal.getsignal(kind) for kind in (signal.SIGTERM, signal.SIGINT)}
        try:
            self.is_listening = True
            yield
        finally:
            self.is_listening = False
            for kind, handler in previous.items():
                signal.signal(kind, handler or signal.SIG_DFL)

    def before_train_iter(self, runner: Any, *args: Any, **kwargs: Any) -> None:
        # The handlers are installed at the first step, since there is nothing to save before it.
        if self.is_listening and resumes_in_mid_epoch(runner.train_loop):
            signal.signal(signal.SIGTERM, self._note)
            # A shell's background job ignores SIGINT.
            if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
                signal.signal(signal.SIGINT, self._note_ctrl_c)
        self.stop_if_asked(runner)

    def stop_if_asked(self, runner: Any) -> None:
        """Saves and raises if any rank has received a signal. Every rank must call this."""
        if self.is_listening:
            votes = torch.tensor([int(self.is_asked), int(self._is_ctrl_c)], device=runner.device)
            all_reduce(votes)
            is_asked, is_ctrl_c = votes.tolist()
            if is_asked:
                runner.call_hook('after_train')  # CheckpointHook saves here.
                kind, cause = (Interrupted, 'Ctrl-C') if is_ctrl_c else (Terminated, 'SIGTERM')
                raise kind(f'stopped by {cause} after step {runner.iter}; go on with --resume')

    def _note(self, *_: Any) -> None:
        self.is_asked = True

    def _note_ctrl_c(self, *_: Any) -> None:
        if self._presses.is_second():
            raise KeyboardInterrupt
        if not self._is_ctrl_c and is_main_process():
            with suppress(OSError):  # not `print`, which the handler may have interrupted
                os.write(2, b'\nhopmm: saving after this step; Ctrl-C again leaves at once\n')
        self.is_asked = self._is_ctrl_c = True
