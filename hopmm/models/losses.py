"""The auxiliary losses that parts return with their tokens. See `Tokens.losses`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from hopmm.errors import UserError
from hopmm.structures import PreparedBatch, Tokens
from hopmm.structures.tokens import to_device

ANSWER_LOSS = 'loss_answer'


class LossCollector:
    """Collects the weighted auxiliary losses of one forward pass, as `PART.loss_NAME`."""

    def __init__(self, parts: Mapping[str, nn.Module | None]) -> None:
        self._weights = {
            name: getattr(part, 'aux_loss_weights', {}) for name, part in parts.items()
        }
        self.taken: dict[str, Tensor] = {}

    @property
    def names(self) -> list[str]:
        return [f'{part}.loss_{name}' for part, own in self._weights.items() for name in own]

    def take(self, part: str, tokens: Tokens) -> Tokens:
        """Records a part's losses, and strips them so that the next part does not pass them on."""
        # Every call must have the same names, because all ranks must log the same keys.
        if set(tokens.losses) != set(self._weights[part]):
            raise UserError(
                f'model.{part} gave the losses {sorted(tokens.losses)}, and its `aux_loss_weights` '
                f'name {sorted(self._weights[part])}; return exactly those in every call'
            )
        for name, weight in self._weights[part].items():
            self.taken[f'{part}.loss_{name}'] = weight * tokens.losses[name].float()
        return replace(tokens, losses={}) if tokens.losses else tokens


def mean_losses(
    losses: Mapping[str, Tensor], batch: PreparedBatch, answer_lengths: Sequence[int]
) -> dict[str, Tensor]:
    """Averages `(F,)` losses over each sample's frames, and then over samples by answer length.

    The cross-entropy weights samples in the same way, so the result does not depend on the
    micro-batch size or the world size.
    """
    total = sum(answer_lengths)
    pairs = zip(batch, answer_lengths, strict=True)
    shares = [length / total / len(each.frames) for each, length in pairs for _ in each.frames]
    weights = torch.tensor(shares or [0.0])  # a batch without frames has run a blank one
    return {name: (loss * to_device(weights, loss.device)).sum() for name, loss in losses.items()}
