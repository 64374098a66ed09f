from dataclasses import dataclass


@dataclass(frozen=True)
class Sampling:
    """How an answer's tokens are drawn at random. The names are transformers' and vLLM's."""

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    """0 keeps all the tokens."""
    min_p: float = 0.0
    seed: int = 0
    """Each answer has its own generator, so that its batch-mates do not change it."""
