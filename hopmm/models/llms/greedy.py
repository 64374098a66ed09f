"""Greedy decoding, by an LLM's `step` alone."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from hopmm.structures import Listener, Prediction, Progress
from hopmm.structures.transfer import select_rows

Step = Callable[[Tensor, list[int] | None], Tensor]
"""`LLM.step`, with its state given."""


def continue_greedily(
    logits: Tensor,
    step: Step,
    prompt_lengths: Sequence[int],
    max_new_tokens: int,
    is_stop_token: Callable[[int], bool],
    detokenize: Callable[[Sequence[int]], str],
    listener: Listener | None = None,
) -> list[Prediction]:
    """Goes on from a prefill's (B, V) logits. A sample that has ended leaves the batch."""
    answers: list[list[int]] = [[] for _ in prompt_lengths]
    log_probs = [0.0] * len(answers)
    finish_reasons: list[str | None] = [None] * len(answers)
    present = list(range(len(answers)))
    for count in range(1, max_new_tokens + 1):
        logits = logits.float()
        best, tokens = logits.max(-1)
        # The step's one read of the device. An id is exact in fp32.
        ids, gains = torch.stack([tokens.float(), best - logits.logsumexp(-1)]).tolist()
        going_on = []
        for row, sample in enumerate(present):
            log_probs[sample] += gains[row]
            has_ended = is_stop_token(int(ids[row]))
            answers[sample] += [] if has_ended else [int(ids[row])]
            is_wanted = listener is None or listener(
                sample,
                Progress(detokenize(answers[sample]), prompt_lengths[sample], count, has_ended),
            )
            if has_ended or count == max_new_tokens:
                finish_reasons[sample] = 'stop' if has_ended else 'length'
            elif is_wanted:
                going_on.append(row)
        if not going_on:
            break
        keep = None if len(going_on) == len(present) else going_on
        present = [present[row] for row in going_on]
        logits = step(tokens if keep is None else select_rows(tokens, keep), keep)
    return list(map(Prediction, map(detokenize, answers), log_probs, finish_reasons))
