"""Converts between FSDP2's sharded tensors and the full tensors that a checkpoint holds."""

from typing import Any

from mmengine.dist import is_main_process
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.utils._pytree import tree_map_only


def gather_on_main(tree: Any) -> Any:
    """Gathers each sharded tensor into the CPU memory of rank 0. Every rank must call this."""

    def gather(tensor: DTensor) -> Tensor | None:
        whole = tensor.full_tensor().detach()
        return whole.cpu() if is_main_process() else None

    return tree_map_only(DTensor, gather, tree)


def shard_like(whole: Tensor, own: Tensor) -> Tensor:
    """Returns this rank's shard of `whole` if `own` is sharded, and else `whole` itself.

    Nothing is sent between ranks, since each one reads the file itself.
    """
    if not isinstance(own, DTensor) or whole.shape != own.shape:
        return whole
    return distribute_tensor(whole, own.device_mesh, own.placements, src_data_rank=None)
