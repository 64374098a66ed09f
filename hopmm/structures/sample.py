from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from hopmm.media.frame import Frame
from hopmm.structures.sampling import Sampling


@dataclass(frozen=True)
class Clip:
    """A frame's place among its sample's frames: it is `frames[position]`."""

    frames: Sequence[Frame]
    position: int
    origin: str = 'the sample'
    """Where it came from, for messages."""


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
    choices: Sequence[str] = ()
    """If it has any, its answer is the likeliest of them. The prompt does not list them."""
    sampling: Sampling | None = None
    """None takes the likeliest token, or the likeliest choice."""
    top_logprobs: int | None = None
    """If set, a listener hears each token's log-probability, and this many of the likeliest."""


@dataclass(frozen=True)
class Prediction:
    answer: str
    log_prob: float | None = field(default=None, compare=False)
    """The natural log of the probability of its tokens, with the one that ends it."""
    finish_reason: str | None = field(default=None, compare=False)
    """`stop` if the model ended it, `length` if `max_new_tokens` cut it; else it is not known."""
    probabilities: Mapping[str, float] | None = field(default=None, compare=False)
    """Of each of the sample's choices. They sum to 1."""


@dataclass(frozen=True)
class TokenLogProb:
    text: str
    log_prob: float
    top: Sequence[tuple[str, float]] = ()
    """The likeliest tokens in its place, with their log-probabilities."""


@dataclass(frozen=True)
class Progress:
    """An answer so far."""

    text: str
    prompt_tokens: int
    answer_tokens: int
    has_ended: bool
    latest: TokenLogProb | None = None
    """The token just added, if the sample has `top_logprobs`. A choice counts as one token."""


Listener = Callable[[int, Progress], bool]
"""Is told a sample's index and progress after each token, and returns False to end it."""
