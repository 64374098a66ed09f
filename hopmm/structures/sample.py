import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np


@dataclass(frozen=True, eq=False)
class Frame:
    """One picture, as uint8 RGB of shape (height, width, 3)."""

    pixels: np.ndarray

    @cached_property
    def digest(self) -> str:
        """Names the content, so that a frame is recognised whichever file it came from."""
        content = hashlib.sha256(np.ascontiguousarray(self.pixels).data).hexdigest()
        return f'{self.pixels.shape}{content}'

    @classmethod
    def blank(cls) -> 'Frame':
        return cls(np.zeros((64, 64, 3), np.uint8))


@dataclass(frozen=True)
class Clip:
    """A frame's place among its sample's frames: it is `frames[position]`."""

    frames: Sequence[Frame]
    position: int


@dataclass(frozen=True)
class Sample:
    """One question about one clip. A sample with no frames is text only."""

    question: str
    frames: Sequence[Frame] = ()
    references: Sequence[str] = ()
    """The right answers. Training learns the first."""
    history: Sequence[tuple[str, str]] = ()
    """Earlier (question, answer) turns."""
    fields: Mapping[str, Any] = field(default_factory=dict)
    """The table's other columns."""
    id: str = ''
    clip: str | None = None
    drive: str | None = None
    tag: str | None = None
    origin: str = 'the sample'
    """Where it came from, for messages: `table.jsonl, line 3`."""


@dataclass(frozen=True)
class Prediction:
    answer: str
