from collections.abc import Sequence
from dataclasses import dataclass
from itertools import repeat

FRAME = -200
"""The placeholder id that marks where a frame's tokens go."""


@dataclass(frozen=True)
class Prompt:
    """The token ids of one sample's prompt and answer."""

    ids: list[int]
    answer: list[int]
    """The answer's ids, including the stop token. Empty when the answer is to be generated."""
    spans: Sequence[Sequence[int]] = ()
    """For a `base`: each frame's placeholder ids, with any tokens that separate its tiles."""

    def with_frames(self, lengths: Sequence[int]) -> 'Prompt':
        """Expands each `FRAME` to one placeholder for each token, and at least to its span."""
        frames = (
            [*span, *[FRAME] * (length - span.count(FRAME))]
            for length, span in zip(lengths, self.spans or repeat(()), strict=False)
        )
        ids = [slot for i in self.ids for slot in (next(frames) if i == FRAME else [i])]
        return Prompt(ids, self.answer)
