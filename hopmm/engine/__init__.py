"""The runner, loops, hooks and metrics that hopmm adds to mmengine."""

from hopmm.engine.answer_loops import QAValLoop
from hopmm.engine.hooks import CheckpointHook, LengthCheckHook, StopHook
from hopmm.engine.metrics import AffinityMetric, QAMetric
from hopmm.engine.optim import TrainableOptimWrapperConstructor, WarmupCosineLR
from hopmm.engine.runner import HoPRunner
from hopmm.engine.testing_loop import QATestLoop
from hopmm.engine.train_loop import QATrainLoop

__all__ = [
    'AffinityMetric',
    'CheckpointHook',
    'HoPRunner',
    'LengthCheckHook',
    'QAMetric',
    'QATestLoop',
    'QATrainLoop',
    'QAValLoop',
    'StopHook',
    'TrainableOptimWrapperConstructor',
    'WarmupCosineLR',
]
