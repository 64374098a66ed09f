from hopmm.models.fusions.base import Fusion
from hopmm.models.fusions.paper import (
    Concatenation,
    JointCrossAttention,
    ParallelCrossAttention,
    SelfCrossAttention,
    SequentialCrossAttention,
)

__all__ = [
    'Concatenation',
    'Fusion',
    'JointCrossAttention',
    'ParallelCrossAttention',
    'SelfCrossAttention',
    'SequentialCrossAttention',
]
