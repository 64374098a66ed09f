import os
from collections.abc import Mapping
from datetime import timedelta
from itertools import count
from pathlib import Path
from typing import Any

import torch
from mmengine.dist import barrier, is_main_process
from mmengine.logging import MMLogger
from mmengine.model import convert_sync_batchnorm, is_model_wrapper, revert_sync_batchnorm
from mmengine.runner import BaseLoop, Runner
from torch import nn

from hopmm.compat.glibc_malloc import keep_freed_memory
from hopmm.compat.mmengine_logs import keep_console_short
from hopmm.datasets.dataset import use_sampling
from hopmm.engine.building import build_model, default_device
from hopmm.engine.precision import choose_precision
from hopmm.errors import UserError
from hopmm.files import write_text
from hopmm.models.checkpoints.folder import LAST_CHECKPOINT, Checkpoint, save_checkpoint
from hopmm.registry import METRICS, MODEL_WRAPPERS

_STORED_CONFIG = ('model', 'custom_imports', 'precision', 'feature_cache')
_run_numbers = count()


class HoPRunner(Runner):
    """mmengine's Runner, with hopmm's way to launch, build, wrap, save and load any `BaseModel`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if kwargs.get('default_scope', 'mmengine') == 'mmengine':
            kwargs['default_scope'] = 'hopmm'
        # mmengine gives runs of one name and second the same logger, and so the same log folder.
        if number := next(_run_numbers):
            kwargs['experiment_name'] = f'{kwargs.get("experiment_name") or "run"}{number}'
        super().__init__(*args, **kwargs)

    @property
    def shared_seed(self) -> int:
        """The first process's seed. With `diff_rank_seed`, mmengine adds the rank to it."""
        return self.seed - (self.rank if self._randomness_cfg.get('diff_rank_seed') else 0)

    @property
    def bare_model(self) -> Any:
        return self.model.module if is_model_wrapper(self.model) else self.model

    def setup_env(self, env_cfg: dict) -> None:
        if self.distributed and not torch.distributed.is_initialized():
            _join_process_group(**env_cfg.get('dist_cfg', {}))
        self.device = default_device()
        if self.device.type == 'cpu':
            keep_freed_memory()
        super().setup_env(env_cfg)

    def build_logger(self, *args: Any, **kwargs: Any) -> MMLogger:
        logger = super().build_logger(*args, **kwargs)
        keep_console_short(logger)
        return logger

    def build_model(self, model: nn.Module | Mapping) -> nn.Module:
        if isinstance(model, nn.Module):
            return model
        precision = choose_precision(self.cfg.get('precision', 'auto'), self.device)
        self.logger.info(
            f'{self.world_size} process(es) on {self.device.type} in {precision}; '
            f'logs in {self.log_dir}'
        )
        return build_model(
            model,
            self.device,
            precision,
            self.cfg.get('feature_cache'),
            for_training=self._train_loop is not None,
            for_checkpoint=self._checkpoint_to_load() is not None,
        )

    def _init_model_weights(self) -> None:
        """`build_model` has done it, for testing as well as training."""

    def wrap_model(self, model_wrapper_cfg: dict | None, model: nn.Module) -> nn.Module:
        model = model.to(self.device)  # mmengine would also choose MPS, where hopmm is untested
        if not self.distributed:
            return revert_sync_batchnorm(model)
        if self.cfg.get('sync_bn'):
            model = convert_sync_batchnorm(model, self.cfg.sync_bn)
        if not any(parameter.requires_grad for parameter in model.parameters()):
            return model
        defaults = {
            'type': 'MMDistributedDataParallel',
            'module': model,
            'device_ids': [self.device.index] if self.device.type == 'cuda' else None,
            'broadcast_buffers': False,
            'find_unused_parameters': self.cfg.get('find_unused_parameters', False),
        }
        return MODEL_WRAPPERS.build({**defaults, **(model_wrapper_cfg or {})})

    def build_train_loop(self, loop: Any) -> Any:
        if isinstance(loop, dict) and 'by_epoch' not in loop:
            loop = _with_default_type(loop, 'QATrainLoop')
        return super().build_train_loop(loop)

    def build_val_loop(self, loop: Any) -> Any:
        return super().build_val_loop(_with_default_type(loop, 'QAValLoop'))

    def build_test_loop(self, loop: Any) -> Any:
        return super().build_test_loop(_with_default_type(loop, 'QATestLoop'))

    def build_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        loader = super().build_dataloader(*args, **kwargs)
        if hasattr(self.bare_model, 'video'):
            use_sampling(loader.dataset, self.bare_model.video)
        return loader

    def build_evaluator(self, evaluator: Any) -> Any:
        # mmengine takes any dict with `metrics` for an Evaluator, but QAMetric has that key too.
        is_metric = isinstance(evaluator, dict) and METRICS.get(str(evaluator.get('type')))
        return super().build_evaluator([evaluator] if is_metric else evaluator)

    def build_optim_wrapper(self, optim_wrapper: Any) -> Any:
        if isinstance(optim_wrapper, dict) and 'optimizer' in optim_wrapper:
            optim_wrapper = {'constructor': 'TrainableOptimWrapperConstructor', **optim_wrapper}
        return super().build_optim_wrapper(optim_wrapper)

    def register_default_hooks(self, hooks: dict | None = None) -> None:
        super().register_default_hooks(
            {'length_check': {'type': 'LengthCheckHook'}, **(hooks or {})}
        )

    def load_or_resume(self) -> None:
        if self._has_loaded:
            return
        if (path := self._checkpoint_to_load()) is None:
            if self._resume:
                self.logger.info(f'{self.work_dir} has no checkpoint to resume; starting anew')
        elif self._resume:
            self.resume(path)
        else:
            is_training = isinstance(self._train_loop, BaseLoop)
            self.load_checkpoint(path, allow_new_hints=is_training)
        self._has_loaded: bool = True

    def load_checkpoint(self, filename: str, allow_new_hints: bool = False) -> Checkpoint:
        checkpoint = Checkpoint.open(filename)
        new = checkpoint.load_into(self.bare_model, self.cfg.get('model'), allow_new_hints)
        self._has_loaded = True
        self.logger.info(f'Loaded {checkpoint.folder}')
        if new:
            self.logger.info(f'These parts are not in it, and start fresh: {", ".join(new)}')
        return checkpoint

    def resume(self, filename: str) -> None:
        checkpoint = self.load_checkpoint(filename)
        for key, now in self._plan().items():
            if (then := checkpoint.meta.get(key)) != now:
                raise UserError(
                    f'{checkpoint.folder} was trained with {key} {then}, and now it is {now}; '
                    'resume with the same settings, or start a new run from it with load_from'
                )
        state = checkpoint.read_training_state()
        self.optim_wrapper.load_state_dict(state['optimizer'])
        for scheduler, saved in zip(self.param_schedulers or [], state['schedulers'], strict=True):
            scheduler.load_state_dict(saved)
        self.train_loop._iter = checkpoint.meta['iter']
        self.train_loop._epoch = checkpoint.meta['epoch']
        self.logger.info(f'Resumed after step {self.iter}')

    def save_checkpoint(
        self, out_dir: str, filename: str, save_optimizer: bool = True, meta: dict | None = None
    ) -> None:
        """Every process calls this, so that a sharded model can gather its weights here."""
        folder = Path(out_dir, filename).absolute()
        if is_main_process():
            cfg = self.cfg.to_dict()
            config = {key: cfg[key] for key in _STORED_CONFIG if key in cfg}
            progress = {'iter': self.iter, 'epoch': self.epoch, **self._plan()}
            state = self._training_state() if save_optimizer else None
            save_checkpoint(
                folder, self.bare_model, {**progress, **(meta or {}), 'config': config}, state
            )
            write_text(Path(self.work_dir, LAST_CHECKPOINT), str(folder))
            self.logger.info(f'Saved {folder}')
        barrier()

    def _checkpoint_to_load(self) -> str | None:
        resumes = self._resume and Path(self.work_dir, LAST_CHECKPOINT).is_file()
        return self._load_from or (self.work_dir if resumes else None)

    def _training_state(self) -> dict[str, Any]:
        return {
            'optimizer': self.optim_wrapper.state_dict(),
            'schedulers': [scheduler.state_dict() for scheduler in self.param_schedulers or []],
        }

    def _plan(self) -> dict[str, Any]:
        """What decides a step's samples and learning rate, and so must not change on resuming."""
        plan = {
            'seed': self.shared_seed,
            'samples': len(self.train_dataloader.dataset),
            'steps_per_epoch': len(self.train_dataloader),
            'max_iters': self.max_iters,
        }
        groups = getattr(self.optim_wrapper, 'param_groups', [])  # none before training starts
        return {**plan, 'lr': sorted({group.get('initial_lr', group['lr']) for group in groups})}


def _with_default_type(loop: Any, name: str) -> Any:
    return {'type': name, **loop} if isinstance(loop, dict) else loop


def _join_process_group(backend: str | None = None, timeout: float = 7200) -> None:
    """Joins torchrun's group. mmengine's own launcher needs a GPU.

    The timeout is long because processes finish their shares of a test at different times.
    """
    if torch.cuda.is_available():
        processes, gpus = int(os.environ['LOCAL_WORLD_SIZE']), torch.cuda.device_count()
        if processes > gpus:
            raise UserError(
                f'{processes} processes for {gpus} GPU(s); start fewer, '
                'or set CUDA_VISIBLE_DEVICES= to run on CPUs'
            )
        torch.cuda.set_device(int(os.environ['LOCAL_RANK']))
        backend = backend or 'nccl'
    elif backend in (None, 'nccl'):
        backend = 'gloo'
    torch.distributed.init_process_group(backend, timeout=timedelta(seconds=timeout))
