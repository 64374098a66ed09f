from hopmm.datasets.camvid import CamVidDataset
from hopmm.datasets.clips import ClipDataset
from hopmm.datasets.dataset import QADataset
from hopmm.datasets.label_maps import LabelMapDataset
from hopmm.datasets.samplers import ClipBatchSampler, GlobalBatchSampler
from hopmm.datasets.transforms import LoadFrames

__all__ = [
    'CamVidDataset',
    'ClipBatchSampler',
    'ClipDataset',
    'GlobalBatchSampler',
    'LabelMapDataset',
    'LoadFrames',
    'QADataset',
]
