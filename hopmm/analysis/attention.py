"""Records attention weights as a model runs, without changing its outputs."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from hopmm.models import Fusion
from hopmm.models.fusions.base import CrossAttention
from hopmm.structures import Tokens

VISUAL = 'visual tokens'

FusionShares = dict[str, dict[str, Tensor]]
"""Maps a layer and a source to that source's share of the attention, as `(frames, queries)`."""


@contextmanager
def recording_fusion(fusion: Fusion) -> Iterator[FusionShares]:
    shares: FusionShares = {}
    names: dict[int, str] = {}

    def name_sources(fuse: Callable, visual: Tokens, hints: Mapping[str, Tokens]) -> Tokens:
        names.update({id(tokens): name for name, tokens in {VISUAL: visual, **hints}.items()})
        return fuse(visual, hints)

    def record(name: str, layer: Any, inputs: tuple, _: Any) -> None:
        queries, sources = inputs[0], list(inputs[1])
        parts = zip(sources, layer.shares(queries, sources).cpu().unbind(-1), strict=True)
        shares[name] = {names.get(id(s), f'source {n}'): x for n, (s, x) in enumerate(parts, 1)}

    with ExitStack() as hooks:
        hooks.enter_context(patch.object(fusion, 'fuse', partial(name_sources, fusion.fuse)))
        for name, layer in fusion.named_modules():
            if isinstance(layer, CrossAttention):
                hook = partial(record, name.removeprefix('layers.'))
                hooks.enter_context(layer.register_forward_hook(hook))
        yield shares


class LastQueryAttention(TorchFunctionMode):
    """Records the last query's weights in each `scaled_dot_product_attention`, while `is_on`.

    In generation, that is the attention behind each new token. transformers' `output_attentions`
    would keep the weights of every query, which take 17 GB for five frames in LLaVA.
    """

    def __init__(self) -> None:
        super().__init__()
        self.is_on = False
        self._rows: list[tuple[int, Tensor]] = []

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if self.is_on and func is scaled_dot_product_attention:
            self._record(*args, **kwargs or {})
        return func(*args, **kwargs or {})

    def over_the_prompt(self, layers: int) -> Tensor | None:
        """Returns the attention on each prompt position, averaged over heads, layers and steps."""
        if not self._rows or len(self._rows) % layers:
            return None
        length = self._rows[0][0]
        # A sliding window holds only the last keys.
        whole = (
            pad(row, (length + call // layers - len(row), 0))
            for call, (_, row) in enumerate(self._rows)
        )
        return torch.stack([row[:length] for row in whole]).mean(0)

    def _record(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        *_: Any,
        scale: float | None = None,
        **__: Any,
    ) -> None:
        with torch.autocast(query.device.type, enabled=False):
            keys = key[0].float().repeat_interleave(query.shape[1] // key.shape[1], dim=0)
            logits = (keys @ query[0, :, -1, :, None].float())[..., 0]
        logits *= scale or query.shape[-1] ** -0.5
        if attn_mask is not None:
            last = attn_mask[0, :, -1]
            logits += last.float().log() if last.dtype == torch.bool else last
        self._rows.append((query.shape[2], logits.softmax(-1).mean(0).cpu()))
