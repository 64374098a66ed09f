"""A question as the model gets it, its prompt, and its answer."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import repeat
from typing import Any

from hopmm.media.frame import Frame

FRAME = -200
"""The placeholder id that marks where a frame's tokens go."""


@dataclass(frozen=True)
class Sampling:
    """The settings for sampling an answer, named as in transformers and vLLM."""

    temperature: float = 1.0
    """The logits are divided by this."""
    top_p: float = 1.0
    """Keeps the fewest likeliest tokens whose probabilities add up to this."""
    top_k: int = 0
    """Keeps this many of the likeliest tokens. 0 keeps all."""
    min_p: float = 0.0
    """Drops the tokens whose probability is below this fraction of the likeliest token's."""
    seed: int = 0
    """Seeds the answer's own generator, so that the other samples in a batch do not affect it."""


@dataclass(frozen=True)
class Clip:
    """A frame's position among the frames of its sample: the frame is `frames[position]`."""

    frames: Sequence[Frame]
    """All the frames of the sample."""
    position: int
    """The index of this frame among them."""
    origin: str = 'the sample'
    """Where the sample came from, for error messages."""

    @property
    def is_last(self) -> bool:
        """Whether this frame ends the clip."""
        return self.position == len(self.frames) - 1


@dataclass(frozen=True)
class Sample:
    """One question about one clip. A batch is a sequence of samples.

    Examples:
        >>> import numpy as np
        >>> from PIL import Image
        >>> from hopmm.structures import Frame, Sample
        >>> frame = Frame(np.array(Image.open('frame.png').convert('RGB')), camera='front')
        >>> sample = Sample('Is the road clear?', [frame], ['Yes.'], fields=dict(speed=30))
        >>> sample.frames[0].camera, sample.references[0]
        ('front', 'Yes.')
    """

    question: str
    """The question, as plain text."""
    frames: Sequence[Frame] = ()
    """The clip's frames, in order. A sample without frames is text only."""
    references: Sequence[str] = ()
    """The ground-truth answers. Training uses the first."""
    history: Sequence[tuple[str, str]] = ()
    """The conversation's earlier turns, as (question, answer) pairs."""
    fields: Mapping[str, Any] = field(default_factory=dict)
    """The table's other columns, which hints can read."""
    id: str = ''
    """The question's id."""
    clip: str | None = None
    """The name of the clip that the question is about."""
    drive: str | None = None
    """The name of the drive that the clip is from."""
    tag: str | None = None
    """The question's category, by which scores are broken down."""
    origin: str = 'the sample'
    """Where the sample came from, for error messages, such as `table.jsonl, line 3`."""
    choices: Sequence[str] = ()
    """If given, the answer is the likeliest of these texts, which the prompt lists."""
    sampling: Sampling | None = None
    """How to sample the answer. None decodes greedily, or takes the likeliest choice."""
    top_logprobs: int | None = None
    """If set, the listener gets each token's log-probability, and this many likeliest tokens."""


@dataclass(frozen=True)
class Prediction:
    """The model's answer to one sample. Predictions compare equal if their texts do."""

    answer: str
    """The answer's text."""
    log_prob: float | None = field(default=None, compare=False)
    """The natural log of the answer's probability, including its stop token."""
    finish_reason: str | None = field(default=None, compare=False)
    """`stop` if the model ended the answer, `length` if `max_new_tokens` did, None if unknown."""
    probabilities: Mapping[str, float] | None = field(default=None, compare=False)
    """The probability of each of the sample's `choices`. They sum to 1."""


@dataclass(frozen=True)
class TokenLogProb:
    """One generated token and its log-probability."""

    text: str
    log_prob: float
    top: Sequence[tuple[str, float]] = ()
    """The likeliest tokens at this position, with their log-probabilities."""


@dataclass(frozen=True)
class Progress:
    """The state of an answer while it is generated, as a `Listener` gets it."""

    text: str
    prompt_tokens: int
    answer_tokens: int
    has_ended: bool
    latest: TokenLogProb | None = None
    """The token just added, if the sample has `top_logprobs`. A choice counts as one token."""


Listener = Callable[[int, Progress], bool]
"""A callback that gets a sample's index and progress after each token. False stops that answer."""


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
