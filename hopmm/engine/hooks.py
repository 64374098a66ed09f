import shutil
from pathlib import Path
from typing import Any

from mmengine.dist import is_main_process
from mmengine.hooks import Hook

from hopmm.datasets.dataset import to_outline
from hopmm.errors import require_positive_int
from hopmm.registry import HOOKS


@HOOKS.register_module()
class CheckpointHook(Hook):
    """Saves `iter_N` at each interval and at the end. All processes take part.

    It stands in for mmengine's hook, which saves on the master alone and deletes old checkpoints
    before it has written the new one.

    Args:
        interval: In epochs, or in steps if not `by_epoch`.
        max_keep_ckpts: How many of the newest to keep; -1 keeps all.
        save_optimizer: Without the optimizer's state, a checkpoint cannot be resumed.
    """

    priority = 'VERY_LOW'

    def __init__(
        self,
        interval: int = 1,
        by_epoch: bool = True,
        max_keep_ckpts: int = -1,
        save_optimizer: bool = True,
    ) -> None:
        require_positive_int('default_hooks.checkpoint.interval', interval)
        self.interval = interval
        self.by_epoch = by_epoch
        self.max_keep_ckpts = max_keep_ckpts
        self.save_optimizer = save_optimizer
        self._saved_step = 0

    def before_train(self, runner: Any) -> None:
        self._saved_step = runner.iter

    def after_train_iter(self, runner: Any, *args: Any, **kwargs: Any) -> None:
        is_due = not self.by_epoch and self.every_n_train_iters(runner, self.interval)
        if is_due or self.is_last_train_iter(runner):
            self._save(runner, runner.iter + 1, runner.epoch)

    def after_train_epoch(self, runner: Any) -> None:
        if self.by_epoch and self.every_n_epochs(runner, self.interval):
            self._save(runner, runner.iter, runner.epoch + 1)

    def after_train(self, runner: Any) -> None:
        self._save(runner, runner.iter, runner.epoch)  # after an early stop

    def _save(self, runner: Any, step: int, epoch: int) -> None:
        if step == self._saved_step:
            return
        runner.save_checkpoint(
            runner.work_dir,
            f'iter_{step}',
            save_optimizer=self.save_optimizer,
            meta={'iter': step, 'epoch': epoch},
        )
        self._saved_step = step
        if self.max_keep_ckpts > 0 and is_main_process():
            names = (
                path.name.removeprefix('iter_') for path in Path(runner.work_dir).glob('iter_*')
            )
            steps = sorted(int(name) for name in names if name.isdecimal() and int(name) <= step)
            for old in steps[: -self.max_keep_ckpts]:
                shutil.rmtree(Path(runner.work_dir, f'iter_{old}'))


@HOOKS.register_module()
class LengthCheckHook(Hook):
    """Finds a sample that is too long for the LLM before the first step, not hours later."""

    def before_train(self, runner: Any) -> None:
        self._check(runner, runner.train_dataloader.dataset, training=True)
        if runner.val_loop is not None:
            self._check(runner, runner.val_dataloader.dataset, training=False)

    def before_test(self, runner: Any) -> None:
        self._check(runner, runner.test_dataloader.dataset, training=False)

    def _check(self, runner: Any, dataset: Any, training: bool) -> None:
        if hasattr(runner.bare_model, 'check_lengths'):
            outlines = (to_outline(dataset.get_data_info(i)) for i in range(len(dataset)))
            runner.bare_model.check_lengths(outlines, training)
