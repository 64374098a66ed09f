"""The passes of a transformers LM over prompts and frames: to learn, to prefill and to decode.

Ids, masks and indices are worked out on the host, so nothing here waits for the device.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from hopmm.models.llms.kv_cache import Prefilled
from hopmm.models.llms.packing import PADDING, SHARED, Pack, block_mask, pad_rows
from hopmm.models.llms.prompt import FRAME, Prompt
from hopmm.structures import Tokens
from hopmm.structures.transfer import mirrored, on_host, select_masked, to_device


@dataclass(frozen=True)
class Passes:
    lm: Any
    """The `Backbone` that holds it."""
    place: Callable[[Tensor, Tensor, Tokens], tuple[Tensor, dict]]
    """See `HFCausalLM.place`."""
    cache_name: str
    takes_positions: bool
    needs_no_mask: bool
    """Whether it can go without a mask. transformers then takes any repeated position id for the
    start of another sequence."""

    def learn_rows(self, prompts: Sequence[Prompt], visual: Tokens) -> Tensor:
        """(N, V): the logits of the N answer tokens, with a row for each sample."""
        # No token attends to padding on its right, so it needs no mask, and flash kernels can run.
        ids = pad_rows([prompt.ids + prompt.answer[:-1] for prompt in prompts], 'right')
        inputs, positions, extras = self.splice(ids.masked_fill(ids == PADDING, 0), visual)
        wanted = [
            (row, len(prompt.ids) - 1 + n)
            for row, prompt in enumerate(prompts)
            for n in range(len(prompt.answer))
        ]
        mask = None if self.needs_no_mask else inputs.mask  # all ones
        return self._run(inputs.values, mask, positions, wanted, use_cache=False, **extras)[0]

    def learn_packs(
        self, packs: Sequence[Pack], prompts: Sequence[Prompt], visual: Tokens
    ) -> Tensor:
        """The same, with a row for each clip."""
        packs = [
            replace(pack, rests={i: r + prompts[i].answer[:-1] for i, r in pack.rests.items()})
            for pack in packs
        ]
        frames = visual.take([row for pack in packs for row in pack.frames])
        inputs, positions, extras = self.splice(pad_rows([p.start + p.ids for p in packs]), frames)
        owners = self._to_device(pad_rows([[SHARED] * len(p.start) + p.owners for p in packs]))
        mask = block_mask(owners, owners.shape[1], inputs.values.dtype)
        # Each suffix's position ids restart at the end of the shared prefix.
        back = [[0] * len(p.start) + [n - s for n, s in enumerate(p.steps, 1)] for p in packs]
        positions = positions - self._to_device(pad_rows(back).clamp(min=0))
        wanted = [
            (row, column)
            for sample, row, end in _ends_by_sample(packs, owners.shape[1])
            for column in range(end - len(prompts[sample].answer), end)
        ]
        return self._run(inputs.values, mask, positions, wanted, use_cache=False, **extras)[0]

    def prefill_rows(self, prompts: Sequence[list[int]], visual: Tokens) -> Prefilled:
        """Each sample has a row of its own."""
        inputs, positions, extras = self.splice(pad_rows(prompts), visual)
        lasts = [(row, inputs.mask.shape[1] - 1) for row in range(len(prompts))]
        mask = None if self.needs_no_mask and inputs.is_known_dense else inputs.mask
        logits, cache = self._run(inputs.values, mask, positions, lasts, use_cache=True, **extras)
        return Prefilled(
            logits,
            cache,
            prompt_lengths=list(map(len, prompts)),
            positions=positions[..., -1],
            owners=torch.where(on_host(inputs.mask), SHARED, PADDING),
            members=[[row] for row in range(len(prompts))],
            dtype=inputs.values.dtype,
        )

    def prefill_packs(self, packs: Sequence[Pack], visual: Tokens) -> Prefilled:
        """Each clip has a row, so its keys and values are computed, stored and read once."""
        frames = visual.take([row for pack in packs for row in pack.frames])
        # The prefixes run on their own, since only a plain causal mask gets the fastest kernels.
        prefixes = self.prefill_rows([pack.start for pack in packs], frames)
        suffixes = self.embed(pad_rows([pack.ids for pack in packs]))  # (R, T, D)
        steps = self._to_device(pad_rows([pack.steps for pack in packs]).clamp(min=0))
        positions = prefixes.positions[..., None] + steps
        owners = torch.cat([prefixes.owners, pad_rows([pack.owners for pack in packs])], dim=1)
        mask = block_mask(self._to_device(owners), suffixes.shape[1], suffixes.dtype)
        ends = _ends_by_sample(packs, suffixes.shape[1])
        lasts = [(row, end - 1) for _, row, end in ends]
        cached = {self.cache_name: prefixes.cache, 'use_cache': True}
        logits, cache = self._run(suffixes, mask, positions, lasts, **cached)
        last_rows, last_columns = self._to_device(lasts).unbind(1)
        return Prefilled(
            logits,
            cache,
            prompt_lengths=[len(packs[row].start + packs[row].rests[i]) for i, row, _ in ends],
            positions=positions[..., last_rows, last_columns],
            owners=owners,
            members=[list(pack.rests) for pack in packs],
            dtype=suffixes.dtype,
        )

    def decode(self, cache: Any, ids: Tensor, mask: Tensor | None, positions: Tensor) -> Any:
        """From (R, S) ids on the device to (R, S, V) logits, and the cache that now has them."""
        embeddings = self.lm.model.get_input_embeddings()(ids)
        cached = {self.cache_name: cache, 'use_cache': True}
        output = self._call(embeddings, mask, positions, **cached)
        return output.logits, output[self.cache_name]

    def splice(self, ids: Tensor, visual: Tokens) -> tuple[Tokens, Tensor, dict]:
        """From (B, T) ids on the host to embeddings with the frames in, and what `place` gives."""
        text, is_frame, device = self.embed(ids), ids == FRAME, self.lm.model.device
        frames = select_masked(visual.values, on_host(visual.mask)).to(text.dtype)
        slots = self._to_device(is_frame.nonzero()).unbind(1)
        inputs = Tokens(text.index_put(slots, frames), mirrored(ids != PADDING, device))
        return inputs, *self.place(inputs.mask, mirrored(is_frame, device), visual)

    def embed(self, ids: Tensor) -> Tensor:
        """Ids on the host. `PADDING` and `FRAME` get token 0's embedding."""
        return self.lm.model.get_input_embeddings()(self._to_device(ids.clamp(min=0)))

    def _run(
        self,
        embeddings: Tensor,
        mask: Tensor | None,
        positions: Tensor,
        wanted: Sequence[tuple[int, int]],
        **options: Any,
    ) -> tuple[Tensor, Any]:
        """(N, V) logits for the N (row, column) pairs in `wanted` only, and any KV cache."""
        index = self._to_device(wanted).unbind(1)
        # A hook, not a call of the head: some models scale or cap their logits after it.
        head = self.lm.model.get_output_embeddings()
        with head.register_forward_pre_hook(lambda _, states: states[0][index][None]):
            output = self._call(embeddings, mask, positions, **options)
        return output.logits[0], output.get(self.cache_name)

    def _call(
        self, embeddings: Tensor, mask: Tensor | None, positions: Tensor, **options: Any
    ) -> Any:
        mask = mask.long() if mask is not None and mask.ndim == 2 else mask
        if self.takes_positions:
            options['position_ids'] = positions
        return self.lm(inputs_embeds=embeddings, attention_mask=mask, **options)

    def _to_device(self, data: Tensor | Sequence) -> Tensor:
        return to_device(data, self.lm.model.device)


def _ends_by_sample(packs: Sequence[Pack], length: int) -> list[tuple[int, int, int]]:
    """(sample, row, the end of its suffix) in the samples' order, for left-padded rows."""
    ends = []
    for row, pack in enumerate(packs):
        end = length - len(pack.ids)
        for sample, suffix in pack.rests.items():
            end += len(suffix)
            ends.append((sample, row, end))
    return sorted(ends)
