"""Packs the questions about one clip into one sequence: a shared prefix, then each suffix.

With a block attention mask, and position ids that restart after the prefix, each suffix sees
exactly what it would see alone.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice, takewhile

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from hopmm.structures import Sample, Tokens
from hopmm.structures.sample import FRAME

SHARED = -2
"""Replaces a sample's index for a prefix token, which all samples of the pack attend to."""
PADDING = -1
"""Replaces a sample's index or a token's id in padding."""


@dataclass(frozen=True)
class Pack:
    """The prompts about one clip, split into their shared prefix and their suffixes."""

    start: list[int]
    """The token ids of the shared prefix, which holds all the frames."""
    rests: dict[int, list[int]]
    """The token ids of each suffix, by its sample's index in the batch."""
    frames: list[int]
    """The rows of the clip's frames in the visual tokens."""

    @property
    def ids(self) -> list[int]:
        """The suffixes' token ids, concatenated."""
        return [token for suffix in self.rests.values() for token in suffix]

    @property
    def owners(self) -> list[int]:
        """The index of each suffix token's sample."""
        return [index for index, suffix in self.rests.items() for _ in suffix]

    @property
    def steps(self) -> list[int]:
        """Each suffix token's position, counted from the prefix's last token."""
        return [step for suffix in self.rests.values() for step in range(1, len(suffix) + 1)]


def find_packs(
    samples: Sequence[Sample], prompts: Sequence[list[int]], visual: Tokens
) -> list[Pack] | None:
    """Returns `split_off_prefixes`, or None if no two samples share their frames' tokens."""
    packs = split_off_prefixes(samples, prompts, visual) if visual.originals else None
    return packs if packs and len(packs) < len(samples) else None


def split_off_prefixes(
    samples: Sequence[Sample], prompts: Sequence[list[int]], visual: Tokens
) -> list[Pack] | None:
    """Returns a pack for each clip, or None if a frame would fall outside its prefix.

    Each suffix has at least one token.
    """
    rows = iter(visual.originals or range(len(visual.mask)))
    clips: dict[tuple, list[int]] = defaultdict(list)
    for index, sample in enumerate(samples):
        frames = tuple(islice(rows, len(sample.frames)))
        clips[frames, None if frames else index].append(index)
    packs = []
    for (frames, _), members in clips.items():
        columns = zip(*(prompts[index][:-1] for index in members), strict=False)
        prefix = [column[0] for column in takewhile(lambda ids: len(set(ids)) == 1, columns)]
        suffixes = {index: prompts[index][len(prefix) :] for index in members}
        # Position ids continue from the prefix's last token, so that token must be text.
        if not prefix or any(FRAME in [prefix[-1], *suffix] for suffix in suffixes.values()):
            return None
        packs.append(Pack(prefix, suffixes, list(frames)))
    return packs


def block_mask(owners: Tensor, queries: int, dtype: torch.dtype) -> Tensor:
    """Builds the additive `(R, 1, Q, T)` attention mask from `(R, T)` owners.

    Each of the last Q = `queries` tokens attends causally to the prefix and to its own suffix.
    """
    keys = torch.arange(owners.shape[1], device=owners.device)
    is_seen = (owners[:, None] == SHARED) | (owners[:, None] == owners[:, -queries:, None])
    is_seen &= keys <= keys[-queries:, None]
    return as_bias(is_seen, dtype)


def as_bias(is_seen: Tensor, dtype: torch.dtype) -> Tensor:
    """Converts `(R, Q, T)` booleans to an additive `(R, 1, Q, T)` attention mask."""
    return torch.zeros_like(is_seen, dtype=dtype).masked_fill(~is_seen, -torch.inf)[:, None]


def pad_rows(rows: Sequence[list[int]], side: str = 'left') -> Tensor:
    """Pads the rows with `PADDING` into an `(R, T)` tensor on the host."""
    tensors = [torch.tensor(row, dtype=torch.long) for row in rows]
    return pad_sequence(tensors, batch_first=True, padding_value=PADDING, padding_side=side)
