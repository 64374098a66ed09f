"""The forward passes of a transformers LM: training, prefill, scoring choices and decoding.

Ids, masks and indices are computed on the host, so nothing here synchronises with the device.
"""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hopmm.models.llms.choices import PrefixTree
from hopmm.models.llms.kv_cache import Prefilled
from hopmm.models.llms.packing import PADDING, SHARED, Pack, as_bias, block_mask, pad_rows
from hopmm.structures import Tokens
from hopmm.structures.sample import FRAME, Prompt
from hopmm.structures.tokens import mirrored, on_host, select_masked, to_device
from hopmm.utils.compat.transformers_versions import stack_caches

Answers = Sequence[Sequence[list[int]]]
"""For each sample, the ids of each of its choices."""


class Spliced(NamedTuple):
    """A batch of prompts with the frames' tokens spliced in."""

    inputs: dict[str, Any]
    """The LM's keyword arguments, except the attention mask and the position ids."""
    mask: Tensor
    """`(B, T)`, True for real tokens."""
    positions: Tensor
    """`(..., B, T)` position ids."""


@dataclass(frozen=True)
class Passes:
    """Lays out prompts and frames as an LM's inputs, and runs the LM on them."""

    lm: Any
    """The `Backbone` that holds the language model."""
    compute_position_ids: Callable[[Tensor, Tensor, Tokens], tuple[Tensor, dict]]
    """See `TransformersLM.compute_position_ids`."""
    cache_name: str
    takes_positions: bool
    needs_no_mask: bool
    """Whether the attention mask may be left out. Without a mask, transformers takes any repeated
    position id for the start of another sequence."""
    filler: int = 0
    """The token id that replaces `PADDING` and `FRAME` before the embedding lookup."""

    def learn_rows(self, prompts: Sequence[Prompt], visual: Tokens) -> Tensor:
        """Returns the `(N, V)` logits of the N answer tokens, with one sequence per sample."""
        # Under causal attention, right padding needs no mask, so flash kernels can run.
        ids = pad_rows([prompt.ids + prompt.answer[:-1] for prompt in prompts], 'right')
        inputs, ones, positions = self.splice(ids.masked_fill(ids == PADDING, self.filler), visual)
        wanted = [
            (row, len(prompt.ids) - 1 + n)
            for row, prompt in enumerate(prompts)
            for n in range(len(prompt.answer))
        ]
        mask = None if self.needs_no_mask else ones
        return self._run(inputs, mask, positions, wanted, use_cache=False)[0]

    def learn_packs(
        self, packs: Sequence[Pack], prompts: Sequence[Prompt], visual: Tokens
    ) -> Tensor:
        """Returns the same logits as `learn_rows`, with one packed sequence per clip."""
        packs = [
            replace(pack, rests={i: s + prompts[i].answer[:-1] for i, s in pack.rests.items()})
            for pack in packs
        ]
        frames = visual.take([row for pack in packs for row in pack.frames])
        inputs, _, positions = self.splice(pad_rows([p.start + p.ids for p in packs]), frames)
        owners = self._to_device(pad_rows([[SHARED] * len(p.start) + p.owners for p in packs]))
        mask = block_mask(owners, owners.shape[1], self.dtype)
        # Each suffix's position ids restart at the end of the shared prefix.
        shift = [[0] * len(p.start) + [n - s for n, s in enumerate(p.steps, 1)] for p in packs]
        positions = positions - self._to_device(pad_rows(shift).clamp(min=0))
        wanted = [
            (row, column)
            for sample, row, end in _ends_by_sample(packs, owners.shape[1])
            for column in range(end - len(prompts[sample].answer), end)
        ]
        return self._run(inputs, mask, positions, wanted, use_cache=False)[0]

    def prefill_rows(self, prompts: Sequence[list[int]], visual: Tokens) -> Prefilled:
        """Prefills with one row of the KV cache for each sample."""
        inputs, mask, positions = self.splice(pad_rows(prompts), visual)
        lasts, is_real = [(row, mask.shape[1] - 1) for row in range(len(prompts))], on_host(mask)
        needed = None if self.needs_no_mask and is_real.all() else mask
        logits, cache = self._run(inputs, needed, positions, lasts, use_cache=True)
        return Prefilled(
            logits,
            cache,
            prompt_lengths=list(map(len, prompts)),
            positions=positions[..., -1],
            owners=torch.where(is_real, SHARED, PADDING),
            members=[[row] for row in range(len(prompts))],
            dtype=self.dtype,
        )

    def prefill_packs(self, packs: Sequence[Pack], visual: Tokens) -> Prefilled:
        """Prefills with one row per clip, so its prefix is computed, stored and read once."""
        prefixes = self._prefill_prefixes(packs, visual)
        suffixes = pad_rows([pack.ids for pack in packs])  # (R, T)
        steps = self._to_device(pad_rows([pack.steps for pack in packs]).clamp(min=0))
        positions = prefixes.positions[..., None] + steps
        owners = torch.cat([prefixes.owners, pad_rows([pack.owners for pack in packs])], dim=1)
        mask = block_mask(self._to_device(owners), suffixes.shape[1], self.dtype)
        ends = _ends_by_sample(packs, suffixes.shape[1])
        lasts = [(row, end - 1) for _, row, end in ends]
        inputs = self._continuing(prefixes.cache, self._to_device(self._filled(suffixes)))
        logits, cache = self._run(inputs, mask, positions, lasts)
        last_rows, last_columns = self._to_device(lasts).unbind(1)
        return Prefilled(
            logits,
            cache,
            prompt_lengths=[len(packs[row].start + packs[row].rests[i]) for i, row, _ in ends],
            positions=positions[..., last_rows, last_columns],
            owners=owners,
            members=[list(pack.rests) for pack in packs],
            dtype=self.dtype,
        )

    def prefill_copies(self, packs: Sequence[Pack], visual: Tokens) -> Prefilled:
        """Prefills each suffix on a copy of its prefix's KV cache, for LMs without block masks.

        The questions run one by one, since padding after a prefix would enter a recurrent state or
        a sliding window. Their caches are then joined, as if the rows had been padded on the left.
        """
        runs = {}
        for pack in packs:
            prefix = self._prefill_prefixes([pack], visual)
            for sample, suffix in pack.rests.items():
                logits, cache = self._continue_a_copy(prefix, suffix, kept_logits=1)
                last = prefix.positions + len(suffix)
                runs[sample] = logits, cache, last, len(pack.start + suffix)
        all_logits, caches, lasts, lengths = zip(*map(runs.__getitem__, sorted(runs)), strict=True)
        return Prefilled(
            torch.cat(all_logits),
            stack_caches(caches, lengths),
            prompt_lengths=list(lengths),
            positions=torch.cat(lasts, dim=-1),
            owners=pad_rows([[SHARED] * length for length in lengths]),
            members=[[sample] for sample in sorted(runs)],
            dtype=self.dtype,
        )

    def score_trees(self, packs: Sequence[Pack], answers: Answers, visual: Tokens) -> Tensor:
        """Returns the `(N, V)` logits of all N tokens of the choices.

        After the prefixes, one pass runs everything. A clip's questions and their choices form a
        tree, so each question also runs only once.
        """
        prefixes, trees = self._prefill_prefixes(packs, visual), []
        wanted: list[list[tuple[int, int]]] = [[] for _ in answers]
        for row, pack in enumerate(packs):
            leaves = [(sample, answer) for sample in pack.rests for answer in answers[sample]]
            trees.append(PrefixTree(pack.rests[sample] + answer[:-1] for sample, answer in leaves))
            for (sample, answer), path in zip(leaves, trees[-1].paths, strict=True):
                wanted[sample] += [(row, node) for node in path[-len(answer) :]]
        ids = pad_rows([tree.ids for tree in trees], 'right')  # (R, T)
        ancestry = torch.stack([tree.ancestry(ids.shape[1]) for tree in trees])  # (R, T, T)
        sees_prefix = (prefixes.owners == SHARED)[:, None].expand(-1, ids.shape[1], -1)
        mask = as_bias(self._to_device(torch.cat([sees_prefix, ancestry], dim=2)), self.dtype)
        positions = prefixes.positions[..., None] + self._to_device(ancestry.sum(dim=2))
        inputs = self._continuing(prefixes.cache, self._to_device(self._filled(ids)))
        return self._run(inputs, mask, positions, [pair for own in wanted for pair in own])[0]

    def score_copies(self, packs: Sequence[Pack], answers: Answers, visual: Tokens) -> Tensor:
        """Does `score_trees`' job for an LM that takes no block mask. See `prefill_copies`."""
        logits: list[list[Tensor]] = [[] for _ in answers]
        for pack in packs:
            prefix = self._prefill_prefixes([pack], visual)
            for sample, suffix in pack.rests.items():
                logits[sample] = [
                    self._continue_a_copy(prefix, suffix + answer[:-1], len(answer))[0]
                    for answer in answers[sample]
                ]
        return torch.cat([each for own in logits for each in own])

    def decode(self, cache: Any, ids: Tensor, mask: Tensor | None, positions: Tensor) -> Any:
        """Runs a step on `(R, S)` ids on the device. Returns `(R, S, V)` logits and the cache."""
        output = self._call(self._continuing(cache, ids), mask, positions)
        return output.logits, output[self.cache_name]

    def splice(self, ids: Tensor, visual: Tokens) -> Spliced:
        """Embeds `(B, T)` ids on the host, and puts `visual`'s tokens where `FRAME` stands."""
        text, is_frame, device = self.embed(ids), ids == FRAME, self.lm.model.device
        frames = select_masked(visual.values, on_host(visual.mask)).to(text.dtype)
        slots = self._to_device(is_frame.nonzero()).unbind(1)
        mask = mirrored(ids != PADDING, device)
        positions, extras = self.compute_position_ids(mask, mirrored(is_frame, device), visual)
        return Spliced({'inputs_embeds': text.index_put(slots, frames), **extras}, mask, positions)

    def text_inputs(self, ids: Tensor) -> dict[str, Any]:
        """Returns the LM's arguments for ids that are on the device and include no `FRAME`."""
        return {'inputs_embeds': self.lm.model.get_input_embeddings()(ids)}

    def embed(self, ids: Tensor) -> Tensor:
        """Embeds ids that are on the host. `PADDING` and `FRAME` get the filler's embedding."""
        return self.lm.model.get_input_embeddings()(self._to_device(self._filled(ids)))

    @property
    def dtype(self) -> torch.dtype:
        return self.lm.model.get_input_embeddings().weight.dtype

    def _prefill_prefixes(self, packs: Sequence[Pack], visual: Tokens) -> Prefilled:
        """Prefills the prefixes alone, since only a plain causal mask gets the fastest kernels."""
        frames = visual.take([row for pack in packs for row in pack.frames])
        return self.prefill_rows([pack.start for pack in packs], frames)

    def _continue_a_copy(
        self, prefix: Prefilled, ids: list[int], kept_logits: int
    ) -> tuple[Tensor, Any]:
        """Runs `ids` on a copy of the prefix's cache. Returns the last logits and that copy."""
        positions = prefix.positions[..., None] + self._to_device(range(1, len(ids) + 1))
        inputs = self._continuing(deepcopy(prefix.cache), self._to_device([ids]))
        wanted = [(0, column) for column in range(len(ids) - kept_logits, len(ids))]
        return self._run(inputs, None, positions, wanted)

    def _filled(self, ids: Tensor) -> Tensor:
        return ids.masked_fill(ids < 0, self.filler)

    def _continuing(self, cache: Any, ids: Tensor) -> dict[str, Any]:
        return {**self.text_inputs(ids), self.cache_name: cache, 'use_cache': True}

    def _run(
        self,
        inputs: dict[str, Any],
        mask: Tensor | None,
        positions: Tensor,
        wanted: Sequence[tuple[int, int]],
        **options: Any,
    ) -> tuple[Tensor, Any]:
        """Returns `(N, V)` logits for the N (row, column) pairs in `wanted`, and any KV cache."""
        index = self._to_device(wanted).unbind(1)
        # Use a hook, since calling the head directly would skip some models' logit scaling or cap.
        head = self.lm.model.get_output_embeddings()
        with head.register_forward_pre_hook(lambda _, states: states[0][index][None]):
            output = self._call(inputs | options, mask, positions)
        return output.logits[0], output.get(self.cache_name)

    def _call(self, inputs: dict[str, Any], mask: Tensor | None, positions: Tensor) -> Any:
        mask = mask.long() if mask is not None and mask.ndim == 2 else mask
        position_ids = {'position_ids': positions} if self.takes_positions else {}
        return self.lm(**inputs, attention_mask=mask, **position_ids)

    def _to_device(self, data: Tensor | Sequence) -> Tensor:
        return to_device(data, self.lm.model.device)


def _ends_by_sample(packs: Sequence[Pack], length: int) -> list[tuple[int, int, int]]:
    """Returns each sample's (index, row, end column of its suffix) in left-padded rows."""
    ends = []
    for row, pack in enumerate(packs):
        end = length - len(pack.ids)
        for sample, suffix in pack.rests.items():
            end += len(suffix)
            ends.append((sample, row, end))
    return sorted(ends)
