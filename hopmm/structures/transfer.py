"""Moves data between the host and a GPU without making the host wait.

Reading a device's tensor stalls the host until all queued work is done, and the GPU then idles
until more is queued. So masks are made on the host, and each remembers its copy there.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def to_device(data: Tensor | Sequence, device: torch.device) -> Tensor:
    """Copies a host tensor, or a list of indices, without blocking."""
    tensor = data if isinstance(data, Tensor) else torch.tensor(data, dtype=torch.long)
    return tensor.to(device, non_blocking=tensor.is_cpu)


def mirrored(host: Tensor, device: torch.device) -> Tensor:
    """Like `to_device`, and `on_host` then knows the values without reading the device."""
    tensor = to_device(host, device)
    _remember(tensor, host)
    return tensor


def host_copy(tensor: Tensor) -> Tensor | None:
    """The tensor's values, if the host has them and they have not been changed in place since."""
    if tensor.is_cpu:
        return tensor
    host, version = getattr(tensor, '_host_copy', (None, None))
    return host if host is not None and version == tensor._version else None


def on_host(tensor: Tensor) -> Tensor:
    """The tensor's values. It reads the device only if the host does not have them."""
    if (host := host_copy(tensor)) is None:
        host = tensor.cpu()
        _remember(tensor, host)
    return host


def derive(compute: Callable[..., Tensor], *masks: Tensor) -> Tensor:
    """`compute(*masks)`, which the host knows too if it knows all of `masks`."""
    hosts = list(map(host_copy, masks))
    if any(host is None for host in hosts):
        return compute(*masks)
    return mirrored(compute(*hosts), masks[0].device)


def length_mask(lengths: Tensor, values: Tensor) -> Tensor:
    """For (B, T, D) values and (B,) lengths on the host: a mirrored mask of the real tokens."""
    return mirrored(torch.arange(values.shape[1]) < lengths[:, None], values.device)


def select_rows(tensor: Tensor, rows: Sequence[int]) -> Tensor:
    """`tensor[rows]`, whose own copy of the list would block."""
    return tensor[to_device(list(rows), tensor.device)]


def select_masked(values: Tensor, mask: Tensor) -> Tensor:
    """`values[mask]` for a (B, T) mask on the host. On the device, its size would be read back."""
    return values[to_device(mask.nonzero(), values.device).unbind(1)]


def _remember(tensor: Tensor, host: Tensor) -> None:
    if not tensor.is_cpu and not tensor.is_inference():  # those do not count their changes
        vars(tensor)['_host_copy'] = host, tensor._version
