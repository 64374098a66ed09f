"""Moves data between the host and a GPU without a sync.

Reading a GPU tensor stalls the host until all queued work is done, and the GPU then idles until
more is queued. So masks are made on the host, and each GPU mask keeps a reference to its host copy.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def to_device(data: Tensor | Sequence, device: torch.device) -> Tensor:
    """Copies a host tensor, or a list of indices, without blocking."""
    tensor = data if isinstance(data, Tensor) else torch.tensor(data, dtype=torch.long)
    return tensor.to(device, non_blocking=tensor.is_cpu)


def mirrored(host: Tensor, device: torch.device) -> Tensor:
    """Like `to_device`, but keeps the host copy, so that `on_host` later needs no sync."""
    tensor = to_device(host, device)
    _remember(tensor, host)
    return tensor


def host_copy(tensor: Tensor) -> Tensor | None:
    """Returns the tensor's host copy, or None if it has none or was since changed in place."""
    if tensor.is_cpu:
        return tensor
    host, version = getattr(tensor, '_host_copy', (None, None))
    return host if host is not None and version == tensor._version else None


def on_host(tensor: Tensor) -> Tensor:
    """Returns the tensor on the host. It syncs with the device only if there is no host copy."""
    if (host := host_copy(tensor)) is None:
        host = tensor.cpu()
        _remember(tensor, host)
    return host


def derive(compute: Callable[..., Tensor], *masks: Tensor) -> Tensor:
    """Returns `compute(*masks)`, with a host copy if all the masks have one."""
    hosts = list(map(host_copy, masks))
    if any(host is None for host in hosts):
        return compute(*masks)
    return mirrored(compute(*hosts), masks[0].device)


def length_mask(lengths: Tensor, values: Tensor) -> Tensor:
    """Makes the mirrored `(B, T)` mask for `(B, T, D)` values, from `(B,)` lengths on the host."""
    return mirrored(torch.arange(values.shape[1]) < lengths[:, None], values.device)


def select_rows(tensor: Tensor, rows: Sequence[int]) -> Tensor:
    """Returns `tensor[rows]`, without the blocking copy that indexing with a list makes."""
    return tensor[to_device(list(rows), tensor.device)]


def select_masked(values: Tensor, mask: Tensor) -> Tensor:
    """Returns `values[mask]` for a `(B, T)` host mask. A GPU mask would sync to get the size."""
    return values[to_device(mask.nonzero(), values.device).unbind(1)]


def _remember(tensor: Tensor, host: Tensor) -> None:
    if not tensor.is_cpu and not tensor.is_inference():  # inference tensors have no `_version`
        vars(tensor)['_host_copy'] = host, tensor._version
