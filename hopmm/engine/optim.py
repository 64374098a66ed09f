import math
from collections.abc import Mapping
from typing import Any

from mmengine.logging import MMLogger
from mmengine.optim import DefaultOptimWrapperConstructor
from mmengine.optim.scheduler import _ParamScheduler
from torch import nn

from hopmm.errors import UserError, first_line
from hopmm.registry import OPTIM_WRAPPER_CONSTRUCTORS, PARAM_SCHEDULERS


@OPTIM_WRAPPER_CONSTRUCTORS.register_module()
class TrainableOptimWrapperConstructor(DefaultOptimWrapperConstructor):
    """mmengine's optimizer constructor, but it skips frozen parameters and repeats of tied ones.

    Args:
        optim_wrapper_cfg: The config's `optim_wrapper`.
        paramwise_cfg: Settings for groups of parameters, such as `custom_keys`, as in mmengine.
    """

    def __init__(self, optim_wrapper_cfg: dict, paramwise_cfg: Mapping | None = None) -> None:
        # Only with a paramwise_cfg does mmengine look at each parameter.
        super().__init__(optim_wrapper_cfg, {**(paramwise_cfg or {}), 'bypass_duplicate': True})

    def __call__(self, model: nn.Module) -> Any:
        names = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
        if not names:
            raise UserError('the model has nothing to train: every part is frozen')
        for key in self.paramwise_cfg.get('custom_keys', {}):
            if not any(key in name for name in names):
                MMLogger.get_current_instance().warning(
                    f'optim_wrapper.paramwise_cfg.custom_keys.{key} matches no trainable parameter'
                )
        try:
            return super().__call__(model)
        except (TypeError, ValueError) as error:
            raise UserError(f'optim_wrapper: {first_line(error)}') from error

    def add_params(
        self, params: list[dict], module: nn.Module, prefix: str = '', **kw: Any
    ) -> None:
        if any(parameter.requires_grad for parameter in module.parameters()):
            super().add_params(params, module, prefix, **kw)
        if not prefix:
            params[:] = _merge_equal_groups(params)


def _merge_equal_groups(groups: list[dict]) -> list[dict]:
    """Merges groups with equal settings, since a fused optimizer launches once for each group.

    mmengine makes a separate group for every tensor.
    """
    merged: dict[str, dict] = {}
    for group in groups:
        settings = {key: value for key, value in group.items() if key != 'params'}
        merged.setdefault(repr(settings), {**settings, 'params': []})['params'] += group['params']
    return list(merged.values())


@PARAM_SCHEDULERS.register_module()
class WarmupCosineLR(_ParamScheduler):
    """A learning rate schedule with linear warm-up, then cosine decay to zero.

    The warm-up is a ratio of the run's length, so it suits any dataset and batch size.

    Args:
        optimizer: The optimizer or its wrapper, which the runner passes.
        end: The total number of steps, which the runner passes by default.
        warmup_ratio: The fraction of the steps that warm up.
        by_epoch: Must be set to False.

    Examples:
        ```python
        param_scheduler = dict(type='WarmupCosineLR', warmup_ratio=0.03, by_epoch=False)
        ```
    """

    def __init__(
        self, optimizer: Any, end: int, warmup_ratio: float = 0.03, by_epoch: bool = True
    ) -> None:
        if by_epoch:  # The Runner gives `end` in steps only if the config says by_epoch=False.
            raise UserError('param_scheduler: WarmupCosineLR counts steps; set by_epoch=False')
        self.warmup_steps = math.ceil(warmup_ratio * end)
        super().__init__(optimizer, 'lr', end=end, by_epoch=False)

    def _get_value(self) -> list[float]:
        if self.last_step < self.warmup_steps:
            factor = (self.last_step + 1) / self.warmup_steps
        else:
            progress = (self.last_step - self.warmup_steps) / (self.end - self.warmup_steps)
            factor = (1 + math.cos(math.pi * progress)) / 2
        return [base * factor for base in self.base_values]
