"""Padded batches of tokens, and moving their masks between the host and a GPU without a sync.

Reading a GPU tensor stalls the host until all queued work is done, and the GPU then idles until
more is queued. So masks are made on the host, and each GPU mask keeps a reference to its host copy.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from hopmm.errors import UserError

Features = dict[str, Tensor]
"""What `extract` returns: named tensors whose first axis has one row for each frame."""


@dataclass(frozen=True)
class Tokens:
    """A padded batch of token sequences, which the parts of a model pass to one another.

    There are B rows of T tokens of width D. From the encoder to the LLM, a row is one frame. Use
    `Tokens.dense` if nothing is padding, and `dataclasses.replace` to change a field.

    Examples:
        >>> import torch
        >>> from hopmm.structures import Tokens
        >>> patches = Tokens.dense(torch.zeros(2, 6, 8), grids=[(2, 3), (2, 3)])
        >>> patches.maps().shape
        torch.Size([2, 8, 2, 3])
        >>> boxes = Tokens(torch.ones(2, 2, 8), mask=torch.tensor([[True, True], [True, False]]))
        >>> joined = Tokens.join([patches, boxes])
        >>> joined.values.shape, joined.mask.sum(dim=1).tolist()
        (torch.Size([2, 8, 8]), [8, 7])
    """

    values: Tensor
    """The tokens, `(B, T, D)`."""
    mask: Tensor
    """A bool tensor, `(B, T)`, that is True for real tokens and False for padding."""
    grids: Sequence[tuple[int, int]] | None = None
    """Each row's (H, W), if its first H x W tokens are image patches in row-major order."""
    side: Tensor | None = None
    """DeepStack features, `(B, patches, layers, D)`: the patches at the encoder's inner layers.

    They bypass the fusion. Qwen3-VL adds them to its LLM's hidden states.
    """
    originals: Sequence[int] | None = None
    """For each row, the index of the first row that is identical to it. None if unknown."""
    losses: Mapping[str, Tensor] = field(default_factory=dict)
    """The part's auxiliary losses, each `(B,)`, under the names in its `aux_loss_weights`."""
    details: Sequence[Any] | None = None
    """Extra data for each row: what the parts of a `base` need, or the text of a `WordHint`."""

    def __post_init__(self) -> None:
        for name, loss in self.losses.items():
            if getattr(loss, 'shape', None) != self.mask.shape[:1]:
                raise UserError(
                    f'the loss {name!r} must be a tensor with one value for each of the '
                    f'{len(self.mask)} rows; leave the mean over them to hopmm'
                )

    @classmethod
    def dense(cls, values: Tensor, grids: Sequence[tuple[int, int]] | None = None) -> 'Tokens':
        """Makes tokens that have no padding.

        Args:
            values: The tokens, `(B, T, D)`.
            grids: Each row's (H, W), if its first tokens are patches.

        Returns:
            Tokens whose mask is all True.
        """
        return cls(
            values, mirrored(torch.ones(values.shape[:2], dtype=torch.bool), values.device), grids
        )

    @classmethod
    def patches(
        cls, values: Tensor, grids: Sequence[tuple[int, int]], side: Tensor | None = None
    ) -> 'Tokens':
        """Makes tokens from patch grids that may differ in size.

        Args:
            values: The patches in row-major order, `(B, T, D)`, padded on the right.
            grids: Each row's (H, W).
            side: DeepStack features, `(B, T, layers, D)`.

        Returns:
            Tokens whose mask is True for the first H x W tokens of each row.
        """
        counts = torch.tensor([height * width for height, width in grids])
        return cls(values, length_mask(counts, values), grids, side)

    @classmethod
    def join(cls, parts: Sequence['Tokens']) -> 'Tokens':
        """Concatenates tokens along the sequence axis.

        Args:
            parts: Tokens with the same number of rows and the same width.

        Returns:
            The joined values and masks, with the grids and other fields of the first part.
        """
        values = torch.cat([part.values for part in parts], dim=1)
        mask = derive(lambda *masks: torch.cat(masks, dim=1), *(part.mask for part in parts))
        return replace(parts[0], values=values, mask=mask)

    @classmethod
    def stack(cls, parts: Sequence['Tokens']) -> 'Tokens':
        """Concatenates the rows of one part's tokens, and pads them on the right."""

        def padded(*tensors: Tensor) -> Tensor:
            return pad_sequence([row for tensor in tensors for row in tensor], batch_first=True)

        def listed(name: str) -> list | None:
            lists = [getattr(part, name) for part in parts]
            return None if None in lists else [item for own in lists for item in own]

        return cls(
            padded(*(part.values for part in parts)),
            derive(padded, *(part.mask for part in parts)),
            listed('grids'),
            losses={name: torch.cat([p.losses[name] for p in parts]) for name in parts[0].losses},
            details=listed('details'),
        )

    @property
    def is_known_dense(self) -> bool:
        """Whether the mask is known to be all True, without a GPU sync to find out."""
        mask = host_copy(self.mask)
        return mask is not None and bool(mask.all())

    def masked_out(self) -> 'Tokens':
        """Returns the same values with every token marked as padding."""
        nothing = torch.zeros(self.mask.shape, dtype=torch.bool)
        return replace(self, mask=mirrored(nothing, self.mask.device))

    def only_rows(self, rows: Sequence[int]) -> 'Tokens':
        """Returns the same values with all rows but `rows` marked as padding."""
        is_kept = torch.zeros(len(self.mask), 1, dtype=torch.bool)
        is_kept[list(rows)] = True
        mask = derive(torch.logical_and, self.mask, mirrored(is_kept, self.mask.device))
        return replace(self, mask=mask)

    def take(self, rows: Sequence[int]) -> 'Tokens':
        """Returns the given rows, in that order. A row may be repeated."""
        grids = None if self.grids is None else [self.grids[row] for row in rows]
        side = None if self.side is None else select_rows(self.side, rows)
        mask = derive(lambda mask: select_rows(mask, rows), self.mask)
        losses = {name: select_rows(loss, rows) for name, loss in self.losses.items()}
        details = None if self.details is None else [self.details[row] for row in rows]
        values = select_rows(self.values, rows)
        return Tokens(values, mask, grids, side, losses=losses, details=details)

    def off_grid(self) -> 'Tokens':
        """Returns the tokens after the largest patch grid, such as those that a fusion appends."""
        count = max((height * width for height, width in self.grids or ()), default=0)
        return Tokens(self.values[:, count:], derive(lambda mask: mask[:, count:], self.mask))

    def maps(self) -> Tensor:
        """Returns the patches as feature maps, `(B, D, H, W)`. All rows must have the same grid."""
        if not self.grids:
            raise UserError("a part needs the frame's patches as a grid, and these form none")
        ((height, width),) = set(self.grids)
        return self.values[:, : height * width].transpose(1, 2).unflatten(2, (height, width))


def flatten_maps(maps: Tensor) -> Tensor:
    """Flattens `(B, D, H, W)` feature maps to `(B, H * W, D)` tokens."""
    return maps.flatten(2).transpose(1, 2)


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
