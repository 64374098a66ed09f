"""What mmengine's Runner lacks."""

from hopmm.engine.affinity_metric import AffinityMetric
from hopmm.engine.answer_loops import QATestLoop, QAValLoop
from hopmm.engine.building import build_model
from hopmm.engine.feature_cache import MemoryFeatureCache
from hopmm.engine.hooks import CheckpointHook, LengthCheckHook
from hopmm.engine.loop import QATrainLoop
from hopmm.engine.metric import QAMetric
from hopmm.engine.optim import TrainableOptimWrapperConstructor, WarmupCosineLR
from hopmm.engine.runner import HoPRunner
from hopmm.engine.sharding import FSDP2
from hopmm.engine.stopping import StopHook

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
