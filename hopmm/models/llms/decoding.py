"""Generator-based decoding, kept for older plugins. New code should use `LLM.prefill`.

A decoder yields each sample's logits, and is sent each sample's next token.
"""

from collections.abc import Generator, Sequence

import torch
from torch import Tensor

from hopmm.models.llms.causal_lm import HFCausalLM
from hopmm.models.llms.generation import PartialAnswer, decode
from hopmm.models.llms.kv_cache import CacheState, OwnRows, SharedRows
from hopmm.models.llms.packing import Pack
from hopmm.structures import Listener, Prediction, Sample, Tokens

Decoder = Generator[Tensor, Tensor, None]
_MAX_STEPS = 4096  # for an LLM that has no max_length


def decode_greedily(
    llm: HFCausalLM,
    decoder: Decoder,
    prompt_lengths: Sequence[int],
    max_new_tokens: int,
    listener: Listener | None,
) -> list[Prediction]:
    logits = next(decoder)
    present = torch.arange(len(logits), device=logits.device)
    all_tokens = torch.zeros_like(present)

    def step(tokens: Tensor, keep: list[int] | None) -> Tensor:
        nonlocal present
        present = present if keep is None else present[keep]
        return decoder.send(all_tokens.index_copy(0, present, tokens))[present]

    answers = [
        PartialAnswer(llm, Sample(''), length, max_new_tokens, listener, row)
        for row, length in enumerate(prompt_lengths)
    ]
    return decode(logits, step, answers)


def row_decoder(llm: HFCausalLM, prompts: Sequence[list[int]], visual: Tokens) -> Decoder:
    prefilled = llm.lm_passes.prefill_rows(prompts, visual)
    yield from _decoder(llm, prefilled.logits, OwnRows(prefilled, llm.max_length or _MAX_STEPS))


def pack_decoder(llm: HFCausalLM, packs: Sequence[Pack], visual: Tokens) -> Decoder:
    prefilled = llm.lm_passes.prefill_packs(packs, visual)
    yield from _decoder(llm, prefilled.logits, SharedRows(prefilled, llm.max_length or _MAX_STEPS))


def _decoder(llm: HFCausalLM, logits: Tensor, state: CacheState) -> Decoder:
    while True:
        logits = llm.step(state, (yield logits))
