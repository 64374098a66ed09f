"""Greedy decoding. A decoder yields each sample's logits, and is sent each one's token."""

from collections.abc import Generator, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn.functional import pad

from hopmm.models.llms.packing import SHARED, Pack, block_mask
from hopmm.structures import Listener, Prediction, Progress, Tokens

if TYPE_CHECKING:
    from hopmm.models.llms.causal_lm import HFCausalLM

Decoder = Generator[Tensor, Tensor, None]
_LAST = (slice(None), -1)


def decode_greedily(
    llm: 'HFCausalLM',
    decoder: Decoder,
    prompt_lengths: Sequence[int],
    max_new_tokens: int,
    listener: Listener | None,
) -> list[Prediction]:
    answers: list[list[int]] = [[] for _ in prompt_lengths]
    log_probs = [0.0] * len(answers)
    finish_reasons: list[str | None] = [None] * len(answers)
    unfinished = set(range(len(answers)))
    logits = next(decoder).float()
    for step in range(1, max_new_tokens + 1):
        best, chosen = logits.max(-1)
        # The step's one copy from the device. An id is exact in fp32.
        tokens, gains = torch.stack([chosen.float(), best - logits.logsumexp(-1)]).tolist()
        for row in sorted(unfinished):
            log_probs[row] += gains[row]
            has_ended = int(tokens[row]) in llm.prompts.stop_ids
            answers[row] += [] if has_ended else [int(tokens[row])]
            is_wanted = listener is None or listener(
                row, Progress(llm._decode(answers[row]), prompt_lengths[row], step, has_ended)
            )
            if has_ended or step == max_new_tokens:
                finish_reasons[row] = 'stop' if has_ended else 'length'
            if has_ended or not is_wanted:
                unfinished.remove(row)
        if not unfinished or step == max_new_tokens:
            break
        logits = decoder.send(chosen).float()
    return list(map(Prediction, map(llm._decode, answers), log_probs, finish_reasons))


def row_decoder(llm: 'HFCausalLM', prompts: Sequence[list[int]], visual: Tokens) -> Decoder:
    """Each sample has a row of its own."""
    inputs, positions, extras = llm._splice(prompts, visual)
    embeddings, mask = inputs.values, inputs.mask
    while True:
        output = llm._run(embeddings, mask, positions, _LAST, use_cache=True, **extras)
        chosen = yield output.logits[0]
        embeddings, mask = llm._embed(chosen[:, None]), pad(mask, (0, 1), value=True)
        positions, extras = positions[..., -1:] + 1, {llm._cache_name: output[llm._cache_name]}


def pack_decoder(llm: 'HFCausalLM', packs: Sequence[Pack], visual: Tokens) -> Decoder:
    """Each clip has a row, so its keys and values are computed, stored and read once."""
    frames = visual.take([row for pack in packs for row in pack.frames])
    starts, positions, extras = llm._splice([pack.start for pack in packs], frames)
    # On their own, since only a plain causal mask gets the fastest kernels.
    output = llm._run(starts.values, starts.mask, positions, _LAST, use_cache=True, **extras)
    origin, history = positions[..., -1:], torch.where(starts.mask, SHARED, -1)

    ids, _ = llm._pad([pack.ids for pack in packs])
    steps, _ = llm._pad([pack.steps for pack in packs])
    owners = _padded_owners(llm, [pack.owners for pack in packs])
    # From then on, each sample has one slot in its pack's row.
    slots = _padded_owners(llm, [list(pack.rests) for pack in packs])
    lengths, _ = llm._pad([list(map(len, pack.rests.values())) for pack in packs])
    wanted, in_slots = _last_of_each(owners), _last_of_each(slots)
    while True:
        history, embeddings = torch.cat([history, owners], dim=1), llm._embed(ids)
        mask = block_mask(history, ids.shape[1], embeddings.dtype)
        cache = {llm._cache_name: output[llm._cache_name]}
        output = llm._run(embeddings, mask, origin + steps, wanted, use_cache=True, **cache)
        chosen = yield output.logits[0]
        lengths = lengths + 1
        ids, owners, steps, wanted = chosen[slots], slots, lengths, in_slots


def _padded_owners(llm: 'HFCausalLM', rows: Sequence[list[int]]) -> Tensor:
    owners, is_real = llm._pad(rows)
    return owners.masked_fill(~is_real, -1)


def _last_of_each(owners: Tensor) -> tuple[Tensor, ...]:
    """The row and the column of each sample's last token, in the samples' order."""
    is_last = (owners >= 0) & (owners != pad(owners[:, 1:], (0, 1), value=-1))
    return is_last.nonzero()[owners[is_last].argsort()].unbind(1)
