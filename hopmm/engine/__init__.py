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
from hopmm.models.runtime.building import build_model
from hopmm.models.runtime.feature_cache import MemoryFeatureCache
from hopmm.models.runtime.sharding import FSDP2
from hopmm.moved import moved_attributes

__all__ = [
    'FSDP2',
    'AffinityMetric',
    'CheckpointHook',
    'HoPRunner',
    'LengthCheckHook',
    'MemoryFeatureCache',
    'QAMetric',
    'QATestLoop',
    'QATrainLoop',
    'QAValLoop',
    'StopHook',
    'TrainableOptimWrapperConstructor',
    'WarmupCosineLR',
    'build_model',
]

__getattr__ = moved_attributes(__name__)
