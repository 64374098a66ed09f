"""Lets `xtuner train CONFIG --deepspeed ...` train HoP. See configs/xtuner."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from mmengine.config import Config
from mmengine.dist import is_main_process
from mmengine.registry import DefaultScope
from mmengine.runner import FlexibleRunner
from torch import Tensor

from hopmm.datasets.dataset import outlines_of, use_sampling
from hopmm.engine.data_checks import hash_data
from hopmm.engine.processes import (
    held_by_main_process,
    join_process_group,
    on_main_process,
    start_patient_worker,
)
from hopmm.engine.runner import refuse_earlier_run, save_run
from hopmm.engine.train_loop import QATrainLoop
from hopmm.errors import UserError, import_extra
from hopmm.models.checkpoints.folder import Checkpoint, collect, read_trained_on
from hopmm.models.pretrained.modules import pretrained_parts
from hopmm.models.runtime.building import build_model
from hopmm.models.runtime.precision import choose_precision
from hopmm.registry import LOOPS, RUNNERS
from hopmm.structures import Sample
from hopmm.utils.compat.xtuner_deepspeed import mend_xtuner
from hopmm.utils.devices import default_device
from hopmm.utils.files import locked_folder

deepspeed = import_extra('deepspeed', 'xtuner', 'this config')
mend_xtuner()


@LOOPS.register_module()
class DeepSpeedTrainLoop(QATrainLoop):
    """`QATrainLoop` for DeepSpeed, with the same arguments. xtuner's runner selects it.

    DeepSpeed steps after a fixed number of micro-batches, so a short last batch is padded with
    dummy samples of zero weight.
    """

    @property
    def passes_a_step(self) -> int:
        share = math.ceil(self.sampler.global_batch_size / self.runner.world_size)
        return math.ceil(share / self.micro_batch_size)

    def _learn_from(self, share: Sequence[Sample]) -> Tensor:
        engine, loss = self.runner.model.model, torch.zeros((), device=self.runner.device)
        for inputs, weight in self._passes(self._micro_batches(share), self.passes_a_step):
            weighted = self._total_of(engine(**inputs, mode='loss'), weight) * weight
            # DeepSpeed averages over micro-batches and ranks. Scaling turns that into a sum.
            engine.backward(weighted * self.passes_a_step * self.runner.world_size)
            engine.step()
            loss += weighted.detach()
        self.runner.message_hub.update_scalar(
            'train/grad_norm', float(engine.get_global_grad_norm())
        )
        return self._finite_sum(loss)


@RUNNERS.register_module('FlexibleRunner')  # the name that xtuner asks for
class XtunerRunner(FlexibleRunner):
    """Runs hopmm's model, loop and checkpoints on the DeepSpeed strategy that xtuner sets up."""

    trained_on: set[int]

    @classmethod
    def from_cfg(cls, cfg: Config) -> 'XtunerRunner':
        if 'strategy' not in cfg or cfg.get('resume'):
            raise UserError('this route needs --deepspeed, and cannot resume; else use hopmm train')
        refuse_earlier_run(cfg.work_dir)
        if cfg.get('compile'):
            raise UserError('this route takes no `compile`; leave it out, or use hopmm train')
        cfg.train_dataloader.pop('max_tokens', None)  # DeepSpeed's number of passes is fixed
        if 'RANK' not in os.environ:  # DeepSpeed needs a process group even when it is alone
            alone = {'RANK': '0', 'WORLD_SIZE': '1', 'LOCAL_WORLD_SIZE': '1'}
            os.environ.update(
                alone, MASTER_ADDR='127.0.0.1', MASTER_PORT=os.environ.get('PORT', '0')
            )
        join_process_group()
        device = default_device()
        precision = choose_precision(cfg.get('precision', 'auto'), device)
        cfg.strategy.config.update(fp16={'enabled': False}, bf16={'enabled': precision == 'bf16'})
        cfg.optim_wrapper.constructor = 'TrainableOptimWrapperConstructor'
        cfg.train_cfg.type = 'DeepSpeedTrainLoop'
        cfg.env_cfg = cfg.get('env_cfg') or {}
        cfg.merge_from_dict(
            {f'{a}_{b}': None for a in ('val', 'test') for b in ('cfg', 'dataloader', 'evaluator')}
        )

        # Build the model before the strategy, or transformers would partition the frozen parts as
        # they load.
        torch.manual_seed(cfg.get('randomness', {}).get('seed') or 0)
        start = Checkpoint.open(cfg.load_from, best=True) if cfg.get('load_from') else None
        model = build_model(
            cfg.model,
            device,
            precision,
            cfg.get('feature_cache'),
            for_training=False,  # DeepSpeed keeps fp32 weights of its own
            for_checkpoint=start is not None,
        )
        if start is not None:
            start.load_into(model, cfg.model, allow_new_hints=True)
        cfg.load_from = None
        # So that the checkpoints load without DeepSpeed.
        cfg.custom_imports.imports = [m for m in cfg.custom_imports.imports if m != __name__]
        runner = super().from_cfg(cfg)
        runner.model = runner.bare_model = model
        runner.trained_on = read_trained_on(model, start.folder if start else None)
        runner.device, runner.shared_seed = device, runner.seed
        return runner

    def train(self) -> Any:
        # The scope that was set for building has ended.
        DefaultScope.get_instance('xtuner', scope_name='hopmm')
        self.trained_on |= on_main_process(hash_data, self.train_dataloader.dataset)
        use_sampling(self.train_dataloader.dataset, self.bare_model.video)
        self.bare_model.check_lengths(outlines_of(self.train_dataloader.dataset), training=True)
        self.strategy.config['gradient_accumulation_steps'] = self.train_loop.passes_a_step
        self.strategy.config['train_micro_batch_size_per_gpu'] = self.train_loop.micro_batch_size
        self._frozen = [
            (self.bare_model.get_submodule(name.rpartition('.')[0]), name.rpartition('.')[2])
            for name, part in pretrained_parts(self.bare_model).items()
            if not name.startswith('llm.') and not any(w.requires_grad for w in part.parameters())
        ]
        self._hide_frozen_parts()
        with held_by_main_process(locked_folder(Path(self.work_dir))):
            refuse_earlier_run(self.work_dir)  # one may have ended while the model loaded
            return super().train()

    def build_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        loader = super().build_dataloader(*args, **kwargs)
        loader.batch_sampler.batch_size = 1  # mmengine wants one; train() sets the real one
        loader.worker_init_fn = partial(start_patient_worker, loader.worker_init_fn)
        return loader

    def save_checkpoint(self, out_dir: str, filename: str, meta: dict, **_: Any) -> None:
        """Saves in hopmm's format, with DeepSpeed's fp32 weights and no optimizer state."""
        with self._showing_frozen_parts():
            tensors, parts = collect(self.bare_model)
        whole = {name: _whole(tensor) for name, tensor in tensors.items()}
        save_run(self, Path(out_dir, filename), whole, meta | parts | {'max_iters': self.max_iters})

    def _hide_frozen_parts(self) -> None:
        """Hides the frozen parts from DeepSpeed.

        Otherwise it would cast them, and ZeRO-3 would hang when a cache hit skips a gather.
        """
        for owner, name in self._frozen:
            vars(owner)[name] = owner._modules.pop(name)

    @contextmanager
    def _showing_frozen_parts(self) -> Iterator[None]:
        for owner, name in self._frozen:
            owner._modules[name] = vars(owner).pop(name)
        yield
        self._hide_frozen_parts()


def _whole(tensor: Tensor) -> Tensor | None:
    """Gathers a partitioned tensor. Every rank must call this, and only rank 0 gets it."""
    with deepspeed.zero.GatheredParameters([tensor], enabled=not tensor.requires_grad):
        whole = deepspeed.utils.safe_get_full_fp32_param(tensor) if tensor.requires_grad else tensor
        return whole.detach().to('cpu', copy=True) if is_main_process() else None
