"""Scores a question's choices by their likelihood as its answer."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from math import log
from sys import float_info
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from hopmm.models.llms.generation import TokenSampler
from hopmm.structures import Prediction, Progress, Sample, TokenLogProb
from hopmm.structures.tokens import to_device


class PrefixTree:
    """A trie of token sequences, in which sequences with a common prefix share its nodes."""

    def __init__(self, sequences: Iterable[Sequence[int]]) -> None:
        nodes: dict[tuple[int, int], int] = {}  # (parent node, token) -> node
        self.paths: list[list[int]] = []
        """Each sequence's nodes."""
        for sequence in sequences:
            path = [-1]
            for token in sequence:
                path.append(nodes.setdefault((path[-1], token), len(nodes)))
            self.paths.append(path[1:])
        self.ids = [token for _, token in nodes]
        self._parents = [parent for parent, _ in nodes]

    def ancestry(self, size: int) -> Tensor:
        """Returns a `(size, size)` mask in which each node sees itself and its ancestors.

        Rows after the last node are padding.
        """
        is_seen = torch.eye(size, dtype=torch.bool)
        for node, parent in enumerate(self._parents):
            if parent >= 0:
                is_seen[node] |= is_seen[parent]
        return is_seen


def answered_with(sample: Sample, choice: str) -> Sample:
    return replace(sample, references=[choice])


def log_likelihoods(logits: Tensor, answers: Sequence[Sequence[int]]) -> list[float]:
    """Returns each answer's log-likelihood, from the `(N, V)` logits of all N answer tokens."""
    targets = to_device([token for answer in answers for token in answer], logits.device)
    losses = cross_entropy(logits.float(), targets, reduction='none').cpu()
    return [-float(each.sum()) for each in losses.split(list(map(len, answers)))]


def choose(sample: Sample, scores: Sequence[float]) -> Prediction:
    """Picks a choice by log-likelihood: the first likeliest, unless the sample has `sampling`."""
    logits = torch.tensor(scores, dtype=torch.float64)
    pick = TokenSampler(sample.sampling, logits.device) if sample.sampling else torch.argmax
    best, shares = int(pick(logits)), logits.softmax(0).tolist()
    probabilities = dict(zip(sample.choices, shares, strict=True))
    return Prediction(sample.choices[best], scores[best], 'stop', probabilities)


def progress_of(llm: Any, sample: Sample, chosen: Prediction, prompt_tokens: int) -> Progress:
    """Builds the single, final `Progress` that a listener gets for a chosen answer."""
    latest = None
    if sample.top_logprobs is not None and chosen.probabilities:
        logs = {text: log(max(p, float_info.min)) for text, p in chosen.probabilities.items()}
        top = Counter(logs).most_common(sample.top_logprobs)
        latest = TokenLogProb(chosen.answer, logs[chosen.answer], top)
    length = len(llm.encode(answered_with(sample, chosen.answer), True).answer)
    return Progress(chosen.answer, prompt_tokens, length, True, latest)
