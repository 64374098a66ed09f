"""The training loop, in which one iteration is one optimizer step."""

import math
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from time import perf_counter
from typing import Any

import numpy as np
import torch
from mmengine.dist import all_gather_object, all_reduce
from mmengine.logging import MMLogger
from mmengine.runner import EpochBasedTrainLoop
from torch import Tensor, nn

from hopmm.config.components import build
from hopmm.datasets import GlobalBatchSampler
from hopmm.datasets.building import for_training
from hopmm.datasets.dataset import qa_datasets_in, to_outline
from hopmm.engine.batches import LoadedRows, PreparingLoader, with_prepared
from hopmm.engine.data_checks import check_columns
from hopmm.engine.micro_batches import micro_batches
from hopmm.engine.processes import peak_host_bytes
from hopmm.errors import UserError, require_positive_int
from hopmm.readers import Problem
from hopmm.registry import DATA_SAMPLERS, DATASETS, LOOPS
from hopmm.structures import Sample
from hopmm.structures.tokens import to_device


@LOOPS.register_module()
class QATrainLoop(EpochBasedTrainLoop):
    """Trains on the answers, with gradient accumulation. This is the default `train_cfg` type.

    One iteration is one optimizer step on one global batch, up to which gradients are accumulated.
    A GPU's micro-batch has at most `train_dataloader.batch_size` samples, and
    `train_dataloader.max_tokens` tokens. With neither, it has one sample. The loss is the mean over
    the global batch's answer tokens, whatever the world size and the micro-batches.

    Args:
        runner: The runner, which passes itself.
        dataloader: The config's `train_dataloader`, which the runner passes.
        max_epochs: The number of epochs. Give either this or `max_iters`.
        max_iters: The number of optimizer steps. It overrides `max_epochs`, which a base config may
            have set.
        global_batch_size: The number of samples in one optimizer step. Defaults to
            `batch_size` times the world size.
        val_begin: When validation starts, in steps if `max_iters` is set and otherwise in epochs.
        val_interval: The interval between validations, in the same unit. Defaults to one epoch, or
            to `max_iters`. The last step is always validated.

    Examples:
        ```python
        train_dataloader = dict(batch_size=2)  # on 4 GPUs, 4 micro-batches are accumulated
        train_cfg = dict(max_epochs=3, global_batch_size=32)
        ```
    """

    def __init__(
        self,
        runner: Any,
        dataloader: dict,
        max_epochs: int | None = None,
        max_iters: int | None = None,
        global_batch_size: int | None = None,
        val_begin: int = 1,
        val_interval: int | None = None,
    ) -> None:
        loader_cfg = dict(dataloader)
        for key in ('drop_last', 'batch_sampler'):
            if loader_cfg.get(key):
                raise UserError(
                    f'train_dataloader.{key}: the sampler makes the batches; leave it out'
                )
        size = loader_cfg.pop('batch_size', None)
        self.max_tokens = loader_cfg.pop('max_tokens', None)
        if global_batch_size is None:
            global_batch_size = (size or 1) * runner.world_size
        self.micro_batch_size = size or (global_batch_size if self.max_tokens else 1)
        self.by_epoch = max_iters is None
        length: Any = max_epochs if self.by_epoch else max_iters
        require_positive_int(f'train_cfg.max_{"epochs" if self.by_epoch else "iters"}', length)
        require_positive_int('train_cfg.global_batch_size', global_batch_size)
        if val_interval is None:
            val_interval = 1 if self.by_epoch else length
        require_positive_int('train_cfg.val_interval', val_interval)
        if global_batch_size < runner.world_size:
            raise UserError(
                f'train_cfg.global_batch_size is {global_batch_size}, which leaves some of the '
                f'{runner.world_size} processes idle; raise it'
            )

        dataset = build(DATASETS, for_training(loader_cfg['dataset']), 'train_dataloader.dataset')
        check_columns(runner.bare_model, dataset)
        self.sampler: GlobalBatchSampler = build(
            DATA_SAMPLERS,
            loader_cfg.get('sampler') or {'type': GlobalBatchSampler},
            'train_dataloader.sampler',
            GlobalBatchSampler,
            dataset=dataset,
            global_batch_size=global_batch_size,
            seed=runner.shared_seed,
        )
        loader_cfg.update(dataset=dataset, sampler=None, batch_sampler=self.sampler)
        loader = runner.build_dataloader(loader_cfg, runner.seed)
        self.sampler = loader.batch_sampler  # build_dataloader copies what it is given
        steps = length * len(loader) if self.by_epoch else length
        super().__init__(runner, loader, math.ceil(steps / len(loader)), val_begin, val_interval)
        self._max_iters = steps
        self._last_end = perf_counter()
        self.bad_rows = BadRowCount(dataset, runner.logger)
        self._preparing = PreparingLoader(runner.bare_model, with_answers=True)
        self._loaded: Sequence[Sample | Problem] = ()
        self._named_losses: dict[str, Tensor] = {}
        self._epoch: int
        self._iter: int

    def run(self) -> nn.Module:
        """Trains until the last step, and returns the model."""
        self.runner.logger.info(
            f'{self.sampler.size} samples, {self.max_iters} steps of '
            f'{self.sampler.global_batch_size}'
        )
        self.runner.call_hook('before_train')
        at_epochs_end = self._iter in (self._epoch * len(self.sampler), self.max_iters)
        # The resumed run may have been stopped during its validation.
        if self._iter and (at_epochs_end or not self.by_epoch):
            self._validate_if_due(self._epoch if self.by_epoch else self._iter)
        while self._iter < self.max_iters and not self.stop_training:
            self.run_epoch()
        if self.bad_rows.limit:
            self.runner.logger.info(f'{len(self.bad_rows.skipped)} bad rows were skipped')
        self.runner.call_hook('after_train')
        return self.runner.model

    def run_epoch(self) -> None:
        """Trains to the end of the epoch. A resumed run may start in the middle of it."""
        self.runner.call_hook('before_train_epoch')
        self._last_end = perf_counter()
        end = (self._epoch + 1) * len(self.sampler)
        self.sampler.start_step = self._iter
        batches = self._preparing(self.dataloader)
        for samples in batches if self._iter < end else ():
            self.run_iter(self._iter, samples)
            if not self.by_epoch:
                self._validate_if_due(self._iter)
            if self._iter < end and (self._iter == self.max_iters or self.stop_training):
                return
        self.runner.call_hook('after_train_epoch')
        self._epoch += 1
        if self.by_epoch:
            self._validate_if_due(self._epoch)

    def run_iter(self, idx: int, loaded: Sequence[Sample | Problem]) -> None:
        """Runs one optimizer step and its hooks.

        Args:
            idx: The step's number, counted from the start of training.
            loaded: This rank's part of the global batch, including any bad rows.
        """
        runner, self._loaded = self.runner, loaded
        data_batch = self.bad_rows.good_ones(loaded[: len(self.sampler.share(idx))])
        runner.model.train()
        # Seeding each step makes dropout reproducible, so a checkpoint needs no RNG state.
        torch.manual_seed(
            np.random.SeedSequence([runner.seed, idx, runner.rank]).generate_state(1)[0]
        )
        runner.call_hook('before_train_iter', batch_idx=idx, data_batch=data_batch)
        loss = self._learn_from(data_batch)
        outputs = {'loss': loss, **self._summed_named_losses(), **self._pace(idx)}
        runner.call_hook('after_train_iter', batch_idx=idx, data_batch=data_batch, outputs=outputs)
        self._iter += 1

    def _learn_from(self, share: Sequence[Sample]) -> Tensor:
        """Makes one optimizer step, and returns the global batch's loss."""
        runner, wrapper = self.runner, self.runner.model
        chunks = self._micro_batches(share)
        # Every rank runs the same number of micro-batches, so that their collectives match.
        count = max(1, *all_gather_object(len(chunks)))
        loss = torch.zeros((), device=runner.device)
        for number, (inputs, weight) in enumerate(self._passes(chunks, count), start=1):
            defer_sync = number < count and hasattr(wrapper, 'no_sync')
            with wrapper.no_sync() if defer_sync else nullcontext():
                mean = self._total_of(wrapper(**inputs, mode='loss'), weight)
                # The wrapper averages gradients over the ranks. Scaling turns that into a sum.
                runner.optim_wrapper.backward(mean * weight * runner.world_size)
            loss += mean.detach() * weight
        loss = self._finite_sum(loss)
        runner.optim_wrapper.step()
        runner.optim_wrapper.zero_grad()
        return loss

    def _total_of(self, losses: dict[str, Tensor], weight: Tensor) -> Tensor:
        """Returns a micro-batch's total loss, and accumulates each named loss for the log."""
        model = self.runner.bare_model
        for name in getattr(model, 'loss_names', ()):
            share = losses[name].detach() * weight
            self._named_losses[name] = self._named_losses.get(name, 0) + share
        return model.parse_losses(losses)[0]

    def _summed_named_losses(self) -> dict[str, Tensor]:
        losses, self._named_losses = self._named_losses, {}
        for loss in losses.values():
            all_reduce(loss)
        return losses

    def _micro_batches(self, share: Sequence[Sample]) -> list[list[Sample]]:
        model, share = self.runner.bare_model, self._as_prepared(share)
        return micro_batches(model, share, self.micro_batch_size, self.max_tokens)

    def _as_prepared(self, samples: Sequence[Sample]) -> Sequence[Sample]:
        loaded = self._loaded
        return loaded.batch.select(samples) if isinstance(loaded, LoadedRows) else samples

    def _passes(self, chunks: list[list[Sample]], count: int) -> Iterator[tuple[dict, Tensor]]:
        """Yields `count` passes' inputs, and their shares of the global batch's answer tokens."""
        model, chunks = self.runner.bare_model, chunks + [[]] * (count - len(chunks))
        tokens = [model.count_answer_tokens(self._as_prepared(chunk)) for chunk in chunks]
        total = to_device(torch.tensor(sum(tokens)), self.runner.device)
        all_reduce(total)
        for chunk, own in zip(chunks, tokens, strict=True):
            inputs = model.data_preprocessor(chunk or [self._filler()], True)
            yield with_prepared(inputs, self._loaded), own / total.clamp(min=1)

    def _finite_sum(self, loss: Tensor) -> Tensor:
        all_reduce(loss)
        if not loss.isfinite():
            raise UserError(
                f'the loss is {loss.item()} at step {self._iter + 1}; stopped with the saved '
                'checkpoints as they were: lower the learning rate, or look for NaN in a hint'
            )
        return loss

    def _pace(self, step: int) -> dict[str, float]:
        """Measures throughput since the last step, and peak CPU memory. mmengine logs a GPU's."""
        since, self._last_end = self._last_end, perf_counter()
        pace = {'samples_per_s': len(self.sampler.global_batch(step)) / (self._last_end - since)}
        if self.runner.device.type == 'cpu':
            pace['memory'] = round(peak_host_bytes() / 2**20)
        return pace

    def _filler(self) -> Sample:
        """Builds the dummy sample that a rank runs, with zero weight, when it has none left."""
        outline = to_outline(self.dataloader.dataset.get_data_info(0))
        examples = getattr(self.runner.bare_model, 'example_fields', {})
        return replace(outline, fields={**outline.fields, **examples})

    def _validate_if_due(self, done: int) -> None:
        is_due = done >= self.val_begin and done % self.val_interval == 0
        if self.runner.val_loop is not None and (is_due or self._iter == self.max_iters):
            self.runner.val_loop.run()


class BadRowCount:
    """Counts the rows that training skips on all ranks, and enforces `max_bad_rows`."""

    def __init__(self, dataset: Any, logger: MMLogger) -> None:
        parts = list(qa_datasets_in(dataset))
        self.limit = sum(part.max_bad_rows for part in parts)
        self.skipped: set[Problem] = set()
        self._logger = logger
        self._add([problem for part in parts for problem in part.skipped])

    def good_ones(self, loaded: Sequence[Sample | Problem]) -> list[Sample]:
        """Returns the valid samples, and counts the rest. Every rank must call it at each step."""
        if self.limit:
            shares = all_gather_object([item for item in loaded if isinstance(item, Problem)])
            self._add([problem for share in shares for problem in share])
        return [item for item in loaded if isinstance(item, Sample)]

    def _add(self, problems: Sequence[Problem]) -> None:
        for problem in problems:
            if problem not in self.skipped:
                self.skipped.add(problem)
                count = f'bad row {len(self.skipped)}, and max_bad_rows is {self.limit}'
                if len(self.skipped) > self.limit:
                    raise UserError(f'{problem} ({count})')
                self._logger.warning(f'Skipped {problem} ({count})')
