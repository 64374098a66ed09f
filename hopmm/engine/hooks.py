"""The hooks that check the data before a run, save checkpoints, and stop on a signal."""

import os
import shutil
import signal
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from time import monotonic
from typing import Any

import torch
from mmengine.dist import all_reduce, is_main_process
from mmengine.hooks import Hook

from hopmm.datasets.dataset import outlines_of
from hopmm.engine.answer_loops import LOSS, QAValLoop
from hopmm.engine.data_checks import check_held_out
from hopmm.engine.processes import on_main_process
from hopmm.engine.resuming import resumes_in_mid_epoch
from hopmm.errors import Interrupted, Terminated, UserError, require_positive_int
from hopmm.models.checkpoints.folder import BEST, Checkpoint
from hopmm.models.runtime.sharding import gathered
from hopmm.registry import HOOKS
from hopmm.utils.processes import CtrlCCounter, can_handle_signals

_FEWEST_QUESTIONS = 10


@HOOKS.register_module()
class CheckpointHook(Hook):
    """Saves a checkpoint folder `iter_N` at each interval and at the end of training.

    This replaces mmengine's hook, which saves on rank 0 alone and deletes old checkpoints before it
    has written the new one. Here all ranks take part, as a sharded model requires.

    Args:
        interval: The number of epochs or steps between checkpoints.
        by_epoch: Whether `interval` counts epochs instead of optimizer steps.
        max_keep_ckpts: How many of the newest checkpoints to keep. -1 keeps all.
        save_optimizer: Whether to save the optimizer's state, which resuming needs.
        save_best: The name of a validation score, such as `accuracy` or `loss`. The weights with
            the best score are saved in the folder `best`. `auto` takes the first metric that the
            evaluator names, or else `accuracy` for short answers and `loss` for sentences.
        rule: Whether a `greater` or a `less` score is better. Defaults to `less` for `loss` and
            `ece`, and else to `greater`.
        every_minutes: Also saves when this many minutes have passed since the last checkpoint,
            since an epoch may take days.

    Examples:
        ```python
        default_hooks = dict(checkpoint=dict(by_epoch=False, interval=200, save_best='auto'))
        ```
    """

    priority = 'VERY_LOW'

    def __init__(
        self,
        interval: int = 1,
        by_epoch: bool = True,
        max_keep_ckpts: int = -1,
        save_optimizer: bool = True,
        save_best: str | None = None,
        rule: str | None = None,
        every_minutes: float | None = None,
    ) -> None:
        require_positive_int('default_hooks.checkpoint.interval', interval)
        if rule not in (None, 'greater', 'less'):
            raise UserError(f"default_hooks.checkpoint.rule is 'greater' or 'less', not {rule!r}")
        self.save_best, self.rule = save_best, rule
        self.interval = interval
        self.by_epoch = by_epoch
        self.max_keep_ckpts = max_keep_ckpts
        self.save_optimizer = save_optimizer
        self.every_minutes = every_minutes
        self._saved_step, self._saved_at = 0, monotonic()

    def before_train(self, runner: Any) -> None:
        self._saved_step, self._saved_at = runner.iter, monotonic()
        if self.save_best:
            self.save_best = self._score_to_choose_by(runner, self.save_best)
        if is_main_process():
            best = Path(runner.work_dir, BEST)
            if not self.save_best and best.is_dir() and runner.iter < runner.max_iters:
                # It would go on standing for the work folder, with no later step compared to it.
                best.rename(best.with_name(f'{BEST}_until_iter_{runner.iter}'))
            # Remove the partial checkpoints of a run that was killed.
            for draft in Path(runner.work_dir).glob('.iter_*.partial'):
                shutil.rmtree(draft)
            for lock in Path(runner.work_dir).glob('.iter_*.lock'):
                lock.unlink()

    def after_val_epoch(self, runner: Any, metrics: Mapping[str, float]) -> None:
        if not self.save_best:
            return
        if self.save_best not in metrics:
            raise UserError(f'save_best: {self.save_best} is none of {", ".join(metrics)}')
        keys = self.save_best, f'{self.save_best}_left_out'
        scores = {key: float(metrics[key]) for key in keys if key in metrics}
        if on_main_process(self._is_best, Path(runner.work_dir, BEST), scores):
            runner.save_checkpoint(runner.work_dir, BEST, False, {'best': scores}, is_last=False)

    def after_train_iter(self, runner: Any, *args: Any, **kwargs: Any) -> None:
        is_due = not self.by_epoch and self.every_n_train_iters(runner, self.interval)
        if is_due or self._is_overdue(runner) or self.is_last_train_iter(runner):
            self._save(runner, runner.iter + 1, runner.epoch)

    def after_train_epoch(self, runner: Any) -> None:
        if self.by_epoch and self.every_n_epochs(runner, self.interval):
            self._save(runner, runner.iter, runner.epoch + 1)

    def after_train(self, runner: Any) -> None:
        self._save(runner, runner.iter, runner.epoch)  # after an early stop

    def _is_overdue(self, runner: Any) -> bool:
        if self.every_minutes is None or not resumes_in_mid_epoch(runner.train_loop):
            return False
        minutes = torch.tensor((monotonic() - self._saved_at) / 60, device=runner.device)
        all_reduce(minutes, 'max')  # so that the processes agree
        return bool(minutes > self.every_minutes)

    def _score_to_choose_by(self, runner: Any, name: str) -> str | None:
        if (loop := runner.val_loop) is None:
            runner.logger.warning('Nothing is validated, so the last checkpoint is the result')
            return None
        datasets = runner.train_dataloader.dataset, loop.dataloader.dataset
        if runner.cfg.get('defaults_of_format') != 1:  # such a run was checked as it began
            on_main_process(check_held_out, *datasets, runner.trained_on, runner.cfg)
        if not isinstance(loop, QAValLoop):
            return name
        if len(loop.records) < (_FEWEST_QUESTIONS if name == 'auto' else 1):
            runner.logger.warning(
                f'{len(loop.records)} validation questions are too few to choose a checkpoint by, '
                'so the last one is the result'
            )
            return None
        name = loop.main_score() if name == 'auto' else name
        loop.with_loss |= name == LOSS
        runner.logger.info(f'The best checkpoint is chosen by validation {name}')
        return name

    def _is_best(self, folder: Path, scores: Mapping[str, float]) -> bool:
        """Compares with the scores stored in `folder`, which survive a resume. A tie wins."""
        name = str(self.save_best)
        rule = self.rule or ('less' if name.rpartition('/')[2] in (LOSS, 'ece') else 'greater')

        def merit(own: Mapping[str, float]) -> tuple[float, float]:
            # A score over fewer rows must not win by leaving out the hard ones.
            return -own.get(f'{name}_left_out', 0), own[name] * (1 if rule == 'greater' else -1)

        record = Checkpoint.open(folder).meta['best'] if folder.is_dir() else {}
        return name not in record or merit(scores) >= merit(record)

    def _save(self, runner: Any, step: int, epoch: int) -> None:
        if step == self._saved_step:
            return
        runner.save_checkpoint(
            runner.work_dir,
            f'iter_{step}',
            save_optimizer=self.save_optimizer,
            meta={'iter': step, 'epoch': epoch},
        )
        self._saved_step, self._saved_at = step, monotonic()
        if self.max_keep_ckpts > 0 and is_main_process():
            names = (
                path.name.removeprefix('iter_') for path in Path(runner.work_dir).glob('iter_*')
            )
            steps = sorted(int(name) for name in names if name.isdecimal() and int(name) <= step)
            for old in steps[: -self.max_keep_ckpts]:
                shutil.rmtree(Path(runner.work_dir, f'iter_{old}'))


@HOOKS.register_module()
class LengthCheckHook(Hook):
    """Checks that every sample fits the LLM's context, before training or testing starts.

    The runner registers this hook by default, as `default_hooks.length_check`.
    """

    def before_train(self, runner: Any) -> None:
        self._check(runner, runner.train_dataloader.dataset, training=True)
        if runner.val_loop is not None:
            self._check(runner, runner.val_dataloader.dataset, training=False)

    def before_test(self, runner: Any) -> None:
        self._check(runner, runner.test_dataloader.dataset, training=False)

    def _check(self, runner: Any, dataset: Any, training: bool) -> None:
        if hasattr(runner.bare_model, 'check_lengths'):
            with gathered(runner.bare_model):
                runner.bare_model.check_lengths(outlines_of(dataset), training)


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
