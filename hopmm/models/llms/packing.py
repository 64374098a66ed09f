"""Several questions about one clip as one sequence: their common start, then each one's rest.

A block mask and repeated positions make each rest see what it would see alone.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice, takewhile

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from hopmm.models.llms.prompt import FRAME
from hopmm.structures import Sample, Tokens

SHARED = -2
"""In place of a sample's index, for a token that all of its pack see."""
PADDING = -1
"""In place of a sample's index or of a token's id."""


@dataclass(frozen=True)
class Pack:
    start: list[int]
    """It holds all the frames."""
    rests: dict[int, list[int]]
    """By the sample's index in the batch."""
    frames: list[int]
    """Their rows in the visual tokens."""

    @property
    def ids(self) -> list[int]:
        return [token for rest in self.rests.values() for token in rest]

    @property
    def owners(self) -> list[int]:
        return [index for index, rest in self.rests.items() for _ in rest]

    @property
    def steps(self) -> list[int]:
        """How far each token of the rests lies behind the start's last."""
        return [step for rest in self.rests.values() for step in range(1, len(rest) + 1)]


def find_packs(
    samples: Sequence[Sample], prompts: Sequence[list[int]], visual: Tokens
) -> list[Pack] | None:
    """None if no two samples share their frames' tokens, or as for `split_off_prefixes`."""
    packs = split_off_prefixes(samples, prompts, visual) if visual.originals else None
    return packs if packs and len(packs) < len(samples) else None


def split_off_prefixes(
    samples: Sequence[Sample], prompts: Sequence[list[int]], visual: Tokens
) -> list[Pack] | None:
    """A pack for each clip. None if a prefix would lack a frame. Each rest has a token at least."""
    rows = iter(visual.originals or range(len(visual.mask)))
    clips: dict[tuple, list[int]] = defaultdict(list)
    for index, sample in enumerate(samples):
        frames = tuple(islice(rows, len(sample.frames)))
        clips[frames, None if frames else index].append(index)
    packs = []
    for (frames, _), members in clips.items():
        columns = zip(*(prompts[index][:-1] for index in members), strict=False)
        start = [column[0] for column in takewhile(lambda ids: len(set(ids)) == 1, columns)]
        rests = {index: prompts[index][len(start) :] for index in members}
        # Positions go on from the start's last token, which must be text for that.
        if not start or any(FRAME in [start[-1], *rest] for rest in rests.values()):
            return None
        packs.append(Pack(start, rests, list(frames)))
    return packs


def block_mask(owners: Tensor, queries: int, dtype: torch.dtype) -> Tensor:
    """For the last `queries` of (rows, length) tokens, as (rows, 1, queries, length) to add."""
    keys = torch.arange(owners.shape[1], device=owners.device)
    is_seen = (owners[:, None] == SHARED) | (owners[:, None] == owners[:, -queries:, None])
    is_seen &= keys <= keys[-queries:, None]
    return as_bias(is_seen, dtype)


def as_bias(is_seen: Tensor, dtype: torch.dtype) -> Tensor:
    """From (R, Q, T) booleans to the (R, 1, Q, T) that attention adds to its logits."""
    return torch.zeros_like(is_seen, dtype=dtype).masked_fill(~is_seen, -torch.inf)[:, None]


def pad_rows(rows: Sequence[list[int]], side: str = 'left') -> Tensor:
    """(R, T) on the host, filled up with `PADDING`."""
    tensors = [torch.tensor(row, dtype=torch.long) for row in rows]
    return pad_sequence(tensors, batch_first=True, padding_value=PADDING, padding_side=side)
