from collections.abc import Sequence
from dataclasses import dataclass

FRAME = -200
"""Stands in the ids where a frame's tokens go."""


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    answer: list[int]
    """With the stop token. Empty when the answer is to be generated."""

    def with_frames(self, lengths: Sequence[int]) -> 'Prompt':
        """Widens each `FRAME` to as many slots as that frame has tokens."""
        widths = iter(lengths)
        ids = [slot for i in self.ids for slot in ([i] * next(widths) if i == FRAME else [i])]
        return Prompt(ids, self.answer)
