import zlib
from random import Random

import torch

from hopmm.models import Hint, WordHint
from hopmm.models.hints.semantic import as_sentence
from hopmm.registry import HINTS
from hopmm.structures import Context, Features, Tokens
from projects.controls.oracle import PHRASES


@HINTS.register_module()
class NoiseHint(Hint):
    """A negative control: random tokens, seeded by the frame's pixels.

    Args:
        tokens: The number of tokens per frame.
        width: The width of the tokens.
    """

    def __init__(self, tokens: int = 22, width: int = 256) -> None:
        super().__init__()
        self.tokens, self.out_width = tokens, width

    def forward(self, features: Features, context: Context) -> Tokens:
        seeds = (zlib.crc32(frame.digest.encode()) for frame in context.frames)
        rows = [
            torch.randn(self.tokens, self.out_width, generator=torch.Generator().manual_seed(seed))
            for seed in seeds
        ]
        return Tokens.dense(torch.stack(rows).to(context.device))


@HINTS.register_module()
class NoiseWords(WordHint):
    """A negative control in words: a random half of the oracle's phrases, fixed for each frame."""

    def __init__(self, text_width: int) -> None:
        super().__init__()
        self.out_width = text_width

    def describe(self, features: Features, context: Context) -> list[str]:
        phrases = list(PHRASES.values())
        draws = (Random(frame.digest) for frame in context.frames)
        return [as_sentence(draw.sample(phrases, len(phrases) // 2)) for draw in draws]
