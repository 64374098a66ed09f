from dataclasses import dataclass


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
