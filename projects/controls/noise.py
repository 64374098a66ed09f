import zlib

import torch

from hopmm.models import Hint
from hopmm.registry import HINTS
from hopmm.structures import Context, Features, Tokens


@HINTS.register_module()
class NoiseHint(Hint):
    """A control that must not help: random tokens, the same whenever the frame is."""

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
