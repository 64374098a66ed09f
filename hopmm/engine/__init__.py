"""The runner, loops, hooks and metrics that hopmm adds to mmengine."""

from hopmm.engine.affinity_metric import AffinityMetric
from hopmm.engine.answer_loops import QAValLoop
from hopmm.engine.hooks import CheckpointHook, LengthCheckHook
from hopmm.engine.loop import QATrainLoop
from hopmm.engine.metric import QAMetric
from hopmm.engine.optim import TrainableOptimWrapperConstructor, WarmupCosineLR
from hopmm.engine.runner import HoPRunner
from hopmm.engine.stopping import StopHook
from hopmm.engine.testing_loop import QATestLoop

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
