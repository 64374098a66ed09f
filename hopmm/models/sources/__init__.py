from hopmm.models.sources.base import Detector, FindingSource, Segmenter
from hopmm.models.sources.column import ColumnFindings
from hopmm.models.sources.huggingface import GroundingDINODetector, HFDetector, HFSegmenter
from hopmm.models.sources.openmmlab import MMDetDetector, MMSegSegmenter
from hopmm.models.sources.scene_words import SceneWords

__all__ = [
    'ColumnFindings',
    'Detector',
    'FindingSource',
    'GroundingDINODetector',
    'HFDetector',
    'HFSegmenter',
    'MMDetDetector',
    'MMSegSegmenter',
    'SceneWords',
    'Segmenter',
]
