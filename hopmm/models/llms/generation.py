"""The generation loop, which runs the model only through the LLM's `step`."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

from hopmm.structures import Listener, Prediction, Progress, Sample, Sampling, TokenLogProb
from hopmm.structures.tokens import select_rows

Step = Callable[[Tensor, list[int] | None], Tensor]
"""`LLM.step`, with its state already bound."""


class PartialAnswer:
    """One sample's answer, which grows by a token at a time.

    `index` is the sample's index in the batch, which is passed to the listener.
    """

    def __init__(
        self,
        llm: Any,
        sample: Sample,
        prompt_tokens: int,
        max_new_tokens: int,
        listener: Listener | None = None,
        index: int = 0,
    ) -> None:
        self.llm, self.sample = llm, sample
        self.prompt_tokens, self.max_new_tokens = prompt_tokens, max_new_tokens
        self._listener, self._index = listener, index
        self._ids: list[int] = []
        self._log_prob = 0.0
        self._finish_reason: str | None = None

    def add(self, token: int, log_prob: float, top: Iterable[tuple[int, float]] = ()) -> bool:
        """Appends a token, tells the listener, and returns whether the answer continues.

        `top` has the id and log-probability of the likeliest tokens, for `Sample.top_logprobs`.
        """
        count, has_ended = len(self._ids) + 1, self.llm.is_stop_token(token)
        self._ids += [] if has_ended else [token]
        self._log_prob += log_prob
        if has_ended or count >= self.max_new_tokens:
            self._finish_reason = 'stop' if has_ended else 'length'
        if self._listener is None:
            return self._finish_reason is None
        latest, text_of = None, self.llm.decode_token
        if self.sample.top_logprobs is not None and not has_ended:
            latest = TokenLogProb(text_of(token), log_prob, [(text_of(t), p) for t, p in top])
        text = self.llm.detokenize(self._ids)
        progress = Progress(text, self.prompt_tokens, count, has_ended, latest)
        return self._listener(self._index, progress) and self._finish_reason is None

    @property
    def prediction(self) -> Prediction:
        return Prediction(self.llm.detokenize(self._ids), self._log_prob, self._finish_reason)


def decode(logits: Tensor, step: Step, answers: Sequence[PartialAnswer]) -> list[Prediction]:
    """Generates from a prefill's `(B, V)` logits. A finished answer leaves the batch."""
    samplers = {
        answer: TokenSampler(answer.sample.sampling, logits.device)
        for answer in answers
        if answer.sample.sampling
    }
    present = list(answers)
    while True:
        logits = logits.float()
        tokens = logits.argmax(-1)  # (B,)
        for row, answer in enumerate(present):
            if answer in samplers:
                tokens[row] = samplers[answer](logits[row])
        unfinished = _add_tokens(present, tokens, logits)
        if not unfinished:
            return [answer.prediction for answer in answers]
        keep = None if len(unfinished) == len(present) else unfinished
        present = [present[row] for row in unfinished]
        logits = step(tokens if keep is None else select_rows(tokens, keep), keep)


class TokenSampler:
    """Samples the tokens of one answer, with its own seeded random generator."""

    def __init__(self, sampling: Sampling, device: torch.device) -> None:
        self._generator = torch.Generator(device).manual_seed(sampling.seed)
        # In the order of transformers' `generate`.
        self._warpers = [transformers.TemperatureLogitsWarper(float(sampling.temperature))]
        if sampling.top_k:
            self._warpers.append(transformers.TopKLogitsWarper(sampling.top_k))
        if sampling.top_p < 1:
            self._warpers.append(transformers.TopPLogitsWarper(sampling.top_p))
        if sampling.min_p:
            self._warpers.append(transformers.MinPLogitsWarper(sampling.min_p))

    def __call__(self, logits: Tensor) -> Tensor:
        """Draws one token from `(V,)` logits, on their device."""
        scores = logits[None]
        for warper in self._warpers:
            scores = warper(None, scores)  # none of them reads the earlier tokens
        return scores.softmax(-1).multinomial(1, generator=self._generator)[0, 0]


def _add_tokens(answers: Sequence[PartialAnswer], tokens: Tensor, logits: Tensor) -> list[int]:
    """Appends the tokens, and returns the rows that continue.

    Log-probabilities are taken before any temperature is applied.
    """
    ids = tokens[:, None]
    if top_k := max(answer.sample.top_logprobs or 0 for answer in answers):
        ids = torch.cat([ids, logits.topk(top_k).indices], dim=1)  # (B, 1 + top_k)
    log_probs = logits.gather(1, ids) - logits.logsumexp(-1, keepdim=True)
    # Ids are exact in fp32, so one device-to-host copy per step carries both.
    rows = torch.stack([ids.float(), log_probs], dim=-1).tolist()
    unfinished = []
    for row, answer in enumerate(answers):
        chosen, *top = ((int(token), log_prob) for token, log_prob in rows[row])
        if answer.add(*chosen, top[: answer.sample.top_logprobs or 0]):
            unfinished.append(row)
    return unfinished
