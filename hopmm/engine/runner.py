from collections.abc import Mapping
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import torch
from mmengine.logging import MMLogger
from mmengine.model import convert_sync_batchnorm, is_model_wrapper, revert_sync_batchnorm
from mmengine.runner import BaseLoop, Runner
from torch import nn

from hopmm.config.components import build
from hopmm.datasets.dataset import use_sampling
from hopmm.engine.data_checks import hash_data
from hopmm.engine.hooks import StopHook
from hopmm.engine.processes import join_process_group, on_main_process, start_patient_worker
from hopmm.engine.resuming import check_all_see, check_same_run, describe_plan, share_out_moments
from hopmm.errors import UserError
from hopmm.models.checkpoints.folder import (
    LAST_CHECKPOINT,
    Checkpoint,
    collect,
    gather_on_main,
    read_trained_on,
    write_checkpoint,
)
from hopmm.models.checkpoints.peft_folder import is_peft_folder, load_peft_folder
from hopmm.models.remote.client import EngineClient
from hopmm.models.remote.endpoint import Endpoint
from hopmm.models.runtime.building import build_model, build_served_model, wants_sharding
from hopmm.models.runtime.precision import choose_precision
from hopmm.models.runtime.sharding import is_sharded, reporting_the_whole_norm
from hopmm.registry import METRICS, MODEL_WRAPPERS
from hopmm.utils.compat.cpu import keep_freed_memory
from hopmm.utils.compat.mmengine_logs import keep_console_short, raise_write_errors
from hopmm.utils.devices import default_device
from hopmm.utils.files import write_text

_STORED_CONFIG = ('model', 'custom_imports', 'precision', 'feature_cache', 'defaults_of_format')
_run_numbers = count()


class HoPRunner(Runner):
    """mmengine's `Runner`, with hopmm's launching, building, wrapping, saving and loading.

    It runs any `BaseModel`. Build it with `HoPRunner.from_cfg(cfg)`, or use `train` and `test` in
    `hopmm.apis.runs`, which also lock their outputs.

    Args:
        *args: Positional arguments of mmengine's `Runner`.
        **kwargs: Keyword arguments of mmengine's `Runner`. `default_scope` defaults to `hopmm`.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if kwargs.get('default_scope', 'mmengine') == 'mmengine':
            kwargs['default_scope'] = 'hopmm'
        # mmengine shares a logger, and so a log folder, between runs that have the same name and
        # start in the same second.
        if number := next(_run_numbers):
            kwargs['experiment_name'] = f'{kwargs.get("experiment_name") or "run"}{number}'
        self.stop_hook = StopHook()
        self.trained_on: set[int] = set()
        """Hashes of all the data that the weights have seen, from `hash_data`."""
        super().__init__(*args, **kwargs)

    def train(self) -> nn.Module:
        self.trained_on |= on_main_process(hash_data, self.train_dataloader.dataset)
        self.trained_on |= read_trained_on(self.bare_model, None)
        with self.stop_hook.listening():
            return super().train()

    @property
    def shared_seed(self) -> int:
        """The seed of rank 0. With `diff_rank_seed`, mmengine adds the rank to `seed`."""
        return self.seed - (self.rank if self._randomness_cfg.get('diff_rank_seed') else 0)

    @property
    def bare_model(self) -> Any:
        """The model without its DDP wrapper."""
        return self.model.module if is_model_wrapper(self.model) else self.model

    def setup_env(self, env_cfg: dict) -> None:
        if self.distributed and not torch.distributed.is_initialized():
            join_process_group(**env_cfg.get('dist_cfg', {}))
        self.device = default_device()
        if self.device.type == 'cpu':
            keep_freed_memory()
        super().setup_env(env_cfg)

    def build_logger(self, *args: Any, **kwargs: Any) -> MMLogger:
        logger = super().build_logger(*args, **kwargs)
        keep_console_short(logger)
        raise_write_errors(logger)
        return logger

    def build_model(self, model: nn.Module | Mapping) -> nn.Module:
        if isinstance(model, nn.Module):
            return model
        if endpoint := self.cfg.get('endpoint'):
            return build_served_model(Endpoint(**endpoint), model, self.device)
        precision = choose_precision(self.cfg.get('precision', 'auto'), self.device)
        self.logger.info(
            f'{self.world_size} process(es) on {self.device.type} in {precision}; '
            f'logs in {self.log_dir}'
        )
        trains, wrapper = self._train_loop is not None, self.cfg.get('model_wrapper_cfg')
        shards = trains and self.world_size > 1 and wants_sharding(wrapper)
        start = self._checkpoint_to_load()
        return build_model(
            model,
            self.device,
            precision,
            self.cfg.get('feature_cache'),
            for_training=trains,
            for_checkpoint=start is not None and not is_peft_folder(start),
            sharding=build(MODEL_WRAPPERS, wrapper, 'model_wrapper_cfg') if shards else None,
            compile=self.cfg.get('compile'),
            engine=EngineClient.at(self.cfg.get('engine_url'), self.cfg.get('engine_timeout')),
        )

    def _init_model_weights(self) -> None:
        """Does nothing, since `build_model` initialises the weights for training and testing."""

    def wrap_model(self, model_wrapper_cfg: dict | None, model: nn.Module) -> nn.Module:
        model = model.to(self.device)  # mmengine would also choose MPS, where hopmm is untested
        if not self.distributed:
            return revert_sync_batchnorm(model)
        # `build_model` has already sharded a model that trains.
        if wants_sharding(model_wrapper_cfg):
            if self._train_loop is not None and self.world_size > 1 and not is_sharded(model):
                raise UserError('FSDP2 shards a model as it is built; give the runner its config')
            return model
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
        loader.worker_init_fn = partial(start_patient_worker, loader.worker_init_fn)
        return loader

    def build_evaluator(self, evaluator: Any) -> Any:
        # mmengine takes any dict with `metrics` for an Evaluator, but QAMetric has that key too.
        is_metric = isinstance(evaluator, dict) and METRICS.get(str(evaluator.get('type')))
        return super().build_evaluator([evaluator] if is_metric else evaluator)

    def build_optim_wrapper(self, optim_wrapper: Any) -> Any:
        if isinstance(optim_wrapper, dict) and 'optimizer' in optim_wrapper:
            optim_wrapper = {'constructor': 'TrainableOptimWrapperConstructor', **optim_wrapper}
        built = super().build_optim_wrapper(optim_wrapper)
        if is_sharded(self.model) and hasattr(built, 'clip_func'):
            built.clip_func = reporting_the_whole_norm(built.clip_func)
        return built

    def register_default_hooks(self, hooks: dict | None = None) -> None:
        super().register_default_hooks(
            {'stop': self.stop_hook, 'length_check': {'type': 'LengthCheckHook'}, **(hooks or {})}
        )

    def load_or_resume(self) -> None:
        if self._has_loaded:
            return
        path = self._checkpoint_to_load()
        if self._resume:
            check_all_see(path, self.work_dir)
        if path is None:
            if self._resume:
                self.logger.info(f'{self.work_dir} has no checkpoint to resume; starting anew')
        elif self._resume:
            self.resume(path)
        elif is_peft_folder(path):
            load_peft_folder(path, self.bare_model)
            self.logger.info(f'Loaded the LoRA in {path}; all other new parts start fresh')
        else:
            is_training = isinstance(self._train_loop, BaseLoop)
            self.load_checkpoint(path, allow_new_hints=is_training)
        self._has_loaded: bool = True

    def load_checkpoint(self, filename: str, allow_new_hints: bool = False) -> Checkpoint:
        checkpoint = Checkpoint.open(filename)
        new = checkpoint.load_into(self.bare_model, self.cfg.get('model'), allow_new_hints)
        self._has_loaded = True
        self.trained_on |= read_trained_on(self.bare_model, checkpoint.folder)
        self.logger.info(f'Loaded {checkpoint.folder}')
        if new:
            self.logger.info(f'These parts are not in it, and start fresh: {", ".join(new)}')
        return checkpoint

    def resume(self, filename: str) -> None:
        checkpoint = Checkpoint.open(filename)
        state = checkpoint.read_training_state()
        check_same_run(checkpoint, describe_plan(self), self.cfg.get('model'))
        self.load_checkpoint(filename)
        share_out_moments(state['optimizer'], self.optim_wrapper.optimizer)
        self.optim_wrapper.load_state_dict(state['optimizer'])
        for scheduler, saved in zip(self.param_schedulers or [], state['schedulers'], strict=True):
            scheduler.load_state_dict(saved)
        self.train_loop._iter = checkpoint.meta['iter']
        self.train_loop._epoch = checkpoint.meta['epoch']
        self.logger.info(f'Resumed after step {self.iter}')

    def save_checkpoint(
        self,
        out_dir: str,
        filename: str,
        save_optimizer: bool = True,
        meta: dict | None = None,
        is_last: bool = True,
    ) -> None:
        """Saves a checkpoint. Every rank must call this, so that shards can be gathered.

        Args:
            out_dir: The folder in which the checkpoint is saved.
            filename: The name of the checkpoint's own folder.
            save_optimizer: Whether to save the optimizer's and the schedulers' states.
            meta: Extra entries for the checkpoint's metadata.
            is_last: Whether to record it as the work folder's last checkpoint.
        """
        for module in filter(is_sharded, self.model.modules()):
            module.reshard()  # a stop may come during validation
        tensors, parts = collect(self.bare_model)
        state = self._training_state() if save_optimizer else None
        if is_sharded(self.model):
            tensors, state = gather_on_main((tensors, state))
        progress = {'iter': self.iter, 'epoch': self.epoch, **describe_plan(self), **(meta or {})}
        if classes := getattr(self.train_dataloader.dataset, 'metainfo', {}).get('classes'):
            parts['classes'] = list(classes)
        save_run(self, Path(out_dir, filename), tensors, progress | parts, state, is_last)

    def _checkpoint_to_load(self) -> str | None:
        resumes = self._resume and Path(self.work_dir, LAST_CHECKPOINT).is_file()
        return self._load_from or (self.work_dir if resumes else None)

    def _training_state(self) -> dict[str, Any]:
        return {
            'optimizer': self.optim_wrapper.state_dict(),
            'schedulers': [scheduler.state_dict() for scheduler in self.param_schedulers or []],
        }


def save_run(
    runner: Any,
    folder: Path,
    tensors: Mapping,
    meta: Mapping,
    state: Mapping | None = None,
    is_last: bool = True,
) -> None:
    """Writes a checkpoint from rank 0, with the runner's config. Every rank must call this."""
    config = {key: value for key, value in runner.cfg.to_dict().items() if key in _STORED_CONFIG}
    folder, meta = folder.absolute(), {**meta, 'config': config}
    on_main_process(write_checkpoint, folder, tensors, meta, state, runner.trained_on)
    if is_last:
        on_main_process(write_text, Path(runner.work_dir, LAST_CHECKPOINT), str(folder))
    runner.logger.info(f'Saved {folder}')


def refuse_earlier_run(work_dir: str) -> None:
    if Path(work_dir, LAST_CHECKPOINT).exists():
        raise UserError(
            f'{work_dir} holds an earlier run; go on with --resume, or give another --work-dir'
        )


def _with_default_type(loop: Any, name: str) -> Any:
    return {'type': name, **loop} if isinstance(loop, dict) else loop
