from hopmm.datasets.dataset import QADataset
from hopmm.datasets.samplers import GlobalBatchSampler
from hopmm.datasets.transforms import LoadFrames

__all__ = ['GlobalBatchSampler', 'LoadFrames', 'QADataset']
