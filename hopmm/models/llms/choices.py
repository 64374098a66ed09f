"""A question's choices, scored by their likelihood as its answer. Nothing is decoded."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from hopmm.structures import Prediction, Sample
from hopmm.structures.transfer import to_device


class PrefixTree:
    """Token sequences as one, in which those that start alike share those tokens."""

    def __init__(self, sequences: Iterable[Sequence[int]]) -> None:
        nodes: dict[tuple[int, int], int] = {}  # by the parent's node and the token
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
        """(size, size) booleans: each node attends to itself and its ancestors. Padding follows."""
        is_seen = torch.eye(size, dtype=torch.bool)
        for node, parent in enumerate(self._parents):
            if parent >= 0:
                is_seen[node] |= is_seen[parent]
        return is_seen


def answered_with(sample: Sample, choice: str) -> Sample:
    return replace(sample, references=[choice])


def log_likelihoods(logits: Tensor, answers: Sequence[Sequence[int]]) -> list[float]:
    """Each answer's, from the (N, V) logits of all their N tokens."""
    targets = to_device([token for answer in answers for token in answer], logits.device)
    losses = cross_entropy(logits.float(), targets, reduction='none').cpu()
    return [-float(each.sum()) for each in losses.split(list(map(len, answers)))]


def likeliest(choices: Sequence[str], scores: Sequence[float]) -> Prediction:
    """From each choice's log-likelihood. Of equals, the first wins."""
    shares = torch.tensor(scores, dtype=torch.float64).softmax(0)
    best, probabilities = int(shares.argmax()), dict(zip(choices, shares.tolist(), strict=True))
    return Prediction(choices[best], scores[best], 'stop', probabilities)
