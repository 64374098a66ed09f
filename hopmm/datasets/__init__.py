from hopmm.datasets.dataset import ClipDataset, QADataset
from hopmm.datasets.label_maps import CamVidDataset, LabelMapDataset
from hopmm.datasets.samplers import ClipBatchSampler, GlobalBatchSampler, MixedClipSampler
from hopmm.datasets.transforms import LoadFrames

__all__ = [
    'CamVidDataset',
    'ClipBatchSampler',
    'ClipDataset',
    'GlobalBatchSampler',
    'LabelMapDataset',
    'LoadFrames',
    'MixedClipSampler',
    'QADataset',
]
