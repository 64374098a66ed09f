"""The base class of fusions, and the attention layer that they are made of."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from hopmm.errors import UserError, require_positive_int
from hopmm.structures import Tokens


class Fusion(nn.Module):
    """The base class of fusions, which mix any number of hints into each frame's visual tokens.

    Implement `fuse`, and register the class in `FUSIONS`. The base class first projects each hint
    to the encoder's width, if its own width differs.

    Args:
        visual_width: The width of the encoder's tokens. Injected.
        hint_widths: The width of each fused hint, by name. Injected.

    Examples:
        >>> from dataclasses import replace
        >>> import torch
        >>> from hopmm.models import Fusion
        >>> from hopmm.structures import Tokens
        >>> class AddMean(Fusion):
        ...     needs_hints = True
        ...
        ...     def fuse(self, visual, hints):
        ...         joined = Tokens.join(list(hints.values()))
        ...         mask = joined.mask[..., None]
        ...         mean = (joined.values * mask).sum(1) / mask.sum(1).clamp(min=1)  # (F, D)
        ...         return replace(visual, values=visual.values + mean[:, None])
        >>> fusion = AddMean(visual_width=16, hint_widths=dict(depth=4))
        >>> visual, depth = Tokens.dense(torch.zeros(2, 9, 16)), Tokens.dense(torch.ones(2, 3, 4))
        >>> fusion(visual, dict(depth=depth)).values.shape
        torch.Size([2, 9, 16])
    """

    appends_tokens = False
    """Whether the fusion returns extra tokens after the visual ones."""
    needs_hints = False
    """Whether building the fusion without any hint is an error."""

    def __init__(self, visual_width: int, hint_widths: Mapping[str, int]) -> None:
        super().__init__()
        if self.needs_hints and not hint_widths:
            raise UserError(f'{type(self).__name__} needs a hint; for a baseline set it to None')
        self.projections = nn.ModuleDict(
            {
                name: nn.Identity() if width == visual_width else nn.Linear(width, visual_width)
                for name, width in hint_widths.items()
            }
        )

    def forward(self, visual: Tokens, hints: Mapping[str, Tokens]) -> Tokens:
        """Projects the hints to the encoder's width, and calls `fuse`."""
        projected = {}
        for name, hint in hints.items():
            values = hint.values.to(visual.values.dtype)
            # Zeroed, because a NaN in the padding would survive a weight of zero.
            values = values if hint.is_known_dense else values.masked_fill(~hint.mask[..., None], 0)
            projected[name] = replace(hint, values=self.projections[name](values))
        return self.fuse(visual, projected)

    def fuse(self, visual: Tokens, hints: Mapping[str, Tokens]) -> Tokens:
        """Mixes the hints into the visual tokens.

        Args:
            visual: The encoder's tokens, `(F, T, D)`.
            hints: Each hint's tokens by name, already projected to the width D. Their lengths
                differ, and their padding must not affect the result.

        Returns:
            The fused tokens, `(F, T, D)`, or more than T of them with `appends_tokens`.
        """
        raise NotImplementedError


class CrossAttention(nn.Module):
    """One multi-head attention layer with biases, and no norm or feed-forward.

    Args:
        width: The width of the queries, the keys and the output.
        num_heads: The number of attention heads. It must divide `width`.
        balance: Lowers each key's logit by the log of its source's count of real tokens, so that
            every source starts with an equal share of the attention.
        zero_output: Initialises the output projection to zero, so that a new model answers as its
            base does.
    """

    def __init__(self, width: int, num_heads: int, balance: bool, zero_output: bool) -> None:
        super().__init__()
        require_positive_int('num_heads', num_heads)
        if width % num_heads:
            raise UserError(f"num_heads {num_heads} does not divide the encoder's width {width}")
        self.num_heads = num_heads
        self.balance = balance
        self.query = nn.Linear(width, width)
        self.key = nn.Linear(width, width)
        self.value = nn.Linear(width, width)
        self.output = nn.Linear(width, width)
        if zero_output:
            nn.init.zeros_(self.output.weight)
            nn.init.zeros_(self.output.bias)

    def forward(self, queries: Tensor, sources: Iterable[Tokens]) -> Tensor:
        """Attends from `(B, T, D)` queries to all sources. A row with no real key gives zeros."""
        sources = list(sources)
        query, key, keys, bias = self._prepare(queries, sources)
        value = self._by_head(self.value(keys.values))
        mixed = scaled_dot_product_attention(query, key, value, attn_mask=bias)
        update = self.output(mixed.transpose(1, 2).flatten(2))
        has_keys = any(source.is_known_dense and source.mask.shape[1] for source in sources)
        return update if has_keys else update * keys.mask.any(dim=1)[:, None, None]

    def shares(self, queries: Tensor, sources: Sequence[Tokens]) -> Tensor:
        """Returns each source's share of the attention, `(B, T, sources)`, averaged over heads."""
        query, key, keys, bias = self._prepare(queries, sources)
        bias = query.new_zeros(len(query)) if bias is None else bias
        rows = [  # one at a time, since the weights are large
            (q @ k.mT / q.shape[-1] ** 0.5 + b).float().softmax(-1).mean(0)
            for q, k, b in zip(query, key, bias, strict=True)
        ]
        weights = torch.stack(rows) * keys.mask[:, None]
        parts = weights.split([source.mask.shape[1] for source in sources], dim=-1)
        return torch.stack([part.sum(-1) for part in parts], dim=-1)

    def _prepare(
        self, queries: Tensor, sources: Sequence[Tokens]
    ) -> tuple[Tensor, Tensor, Tokens, Tensor | None]:
        keys = Tokens.join(sources)
        query, key = self._by_head(self.query(queries)), self._by_head(self.key(keys.values))
        if keys.is_known_dense and not self.balance:  # only then can a flash kernel run
            return query, key, keys, None
        bias = torch.cat([self._key_bias(source) for source in sources], dim=1)
        bias = bias.masked_fill(~keys.mask & keys.mask.any(dim=1, keepdim=True), -torch.inf)
        return query, key, keys, bias.to(query.dtype)[:, None, None]

    def _by_head(self, tokens: Tensor) -> Tensor:
        return tokens.unflatten(-1, (self.num_heads, -1)).transpose(1, 2)  # (B, heads, T, d)

    def _key_bias(self, source: Tokens) -> Tensor:
        if not self.balance:
            return torch.zeros_like(source.mask, dtype=torch.float32)
        counts = source.mask.sum(dim=1, keepdim=True).clamp(min=1)
        return -counts.log().expand_as(source.mask)
