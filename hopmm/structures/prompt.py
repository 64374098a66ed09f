from collections.abc import Sequence
from dataclasses import dataclass
from itertools import repeat

FRAME = -200
"""Stands in the ids where a frame's tokens go."""


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    answer: list[int]
    """With the stop token. Empty when the answer is to be generated."""
    spans: Sequence[Sequence[int]] = ()
    """For a `base`: each frame's slots, with any tokens that separate its tiles."""

    def with_frames(self, lengths: Sequence[int]) -> 'Prompt':
        """Widens each `FRAME` to as many slots as that frame has tokens, and at least its span."""
        frames = (
            [*span, *[FRAME] * (length - span.count(FRAME))]
            for length, span in zip(lengths, self.spans or repeat(()), strict=False)
        )
        ids = [slot for i in self.ids for slot in (next(frames) if i == FRAME else [i])]
        return Prompt(ids, self.answer)
