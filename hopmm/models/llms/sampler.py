"""Draws tokens at random, through transformers' logits processors."""

import torch
import transformers
from torch import Tensor

from hopmm.structures import Sampling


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
