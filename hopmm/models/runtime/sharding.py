"""FSDP2, applied from outside the model."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from mmengine.dist import get_world_size
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

from hopmm.errors import UserError
from hopmm.registry import MODEL_WRAPPERS


@MODEL_WRAPPERS.register_module()
class FSDP2:
    """Shards the trainable weights, their gradients and the optimizer's state across the ranks.

    Each of the LLM's layers is gathered only while it runs. The other trainable parts stay gathered
    for the whole forward and backward pass. Frozen weights are replicated, so a hit in the feature
    cache never skips a collective.

    Args:
        reshard_after_forward: If False, each layer stays gathered until its backward pass. That
            takes more memory, and saves a third of the communication.

    Examples:
        ```python
        model_wrapper_cfg = dict(type='FSDP2')
        ```
    """

    def __init__(self, reshard_after_forward: bool = True) -> None:
        if not hasattr(FSDPModule, 'set_reshard_after_forward'):
            raise UserError('FSDP2 needs torch 2.8 or later: pip install -U torch torchvision')
        self.reshard_after_forward = reshard_after_forward

    def apply(self, model: Any, device: torch.device, precision: str) -> None:
        """Casts to fp32 and shards one layer at a time, so no rank holds the whole fp32 model."""
        mesh = init_device_mesh(device.type, (get_world_size(),))
        dtype = torch.bfloat16 if precision == 'bf16' else None
        for module in (*(model.llm.layers if hasattr(model, 'llm') else ()), model):
            frozen = {weight for weight in module.parameters() if not weight.requires_grad}
            if len(frozen) == len(list(module.parameters())):
                continue
            for weight in module.parameters():
                if weight.requires_grad and weight.dtype != torch.float32:
                    weight.data = weight.data.float()
            is_layer = module is not model
            policy = MixedPrecisionPolicy(
                dtype if is_layer else None, torch.float32, cast_forward_inputs=False
            )
            reshards = is_layer and self.reshard_after_forward
            fully_shard(
                module,
                mesh=mesh,
                reshard_after_forward=reshards,
                mp_policy=policy,
                ignored_params=frozen,
            )
            module.reshards = reshards


def is_sharded(model: nn.Module) -> bool:
    return isinstance(model, FSDPModule)


@contextmanager
def gathered(model: nn.Module) -> Iterator[None]:
    """Keeps a sharded model gathered, for inference. Every rank must enter this context.

    No collectives run inside it, so the ranks may generate different numbers of answers and tokens.
    Gathering each layer again for every token would also be far slower.
    """
    units: list[Any] = [module for module in model.modules() if is_sharded(module)]
    for unit in units:
        unit.set_reshard_after_forward(False, recurse=False)
        unit.unshard()
    try:
        yield
    finally:
        for unit in units:
            unit.reshard()
            unit.set_reshard_after_forward(unit.reshards, recurse=False)


def reporting_the_whole_norm(clip: Callable) -> Callable:
    """Wraps gradient clipping to return the global norm. mmengine would log only one shard."""

    def run(*args: Any, **kwargs: Any) -> Any:
        norm = clip(*args, **kwargs)
        return norm if norm is None else norm.full_tensor()

    return run
