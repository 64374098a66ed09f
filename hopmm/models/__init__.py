"""`HoP`, its parts, and the base classes that plugins subclass."""

from hopmm.models import stored_qwen3_vl  # noqa: F401 (it registers its parts)
from hopmm.models.adapters import Adapter, MLPAdapter, PixelShuffleAdapter
from hopmm.models.efficient.distilling import AffinityDecoder, AffinityDistiller
from hopmm.models.efficient.heads import DistilledAffinity, HeadSegmenter, HeadSemantic
from hopmm.models.efficient.segmentation import EncoderBackbone, ViTDetPyramid
from hopmm.models.encoders import (
    CLIPEncoder,
    DINOv2Encoder,
    Encoder,
    MMPretrainEncoder,
    SigLIPEncoder,
)
from hopmm.models.families import Family
from hopmm.models.fusions.base import Fusion
from hopmm.models.fusions.paper import (
    Concatenation,
    JointCrossAttention,
    ParallelCrossAttention,
    SelfCrossAttention,
    SequentialCrossAttention,
)
from hopmm.models.hints.affinity import DINOv2Affinity, MMPretrainAffinity
from hopmm.models.hints.base import Hint, WordHint
from hopmm.models.hints.columns import ColumnWords
from hopmm.models.hints.openmmlab import OpenMMLabSemantic
from hopmm.models.hints.queries import QueryHint
from hopmm.models.hints.question import CLIPQuestion, LLMQuestion
from hopmm.models.hints.semantic import (
    DETRSemantic,
    DETRWords,
    GroundingDINOSemantic,
    Mask2FormerSemantic,
)
from hopmm.models.hop import HoP, HoPDataPreprocessor
from hopmm.models.llms import LLM, HFCausalLM
from hopmm.models.pretrained.modules import Backbone, Pretrained
from hopmm.models.reducers import AffinityMerge, DropPadding, Reducer
from hopmm.models.sources.base import Detector, FindingSource, Segmenter
from hopmm.models.sources.column import ColumnFindings
from hopmm.models.sources.huggingface import GroundingDINODetector, HFDetector, HFSegmenter
from hopmm.models.sources.openmmlab import MMDetDetector, MMSegSegmenter
from hopmm.models.sources.scene_words import SceneWords
from hopmm.models.vlm.llm import VLMLanguageModel
from hopmm.models.vlm.vision import VLMAdapter, VLMEncoder

__all__ = [
    'LLM',
    'Adapter',
    'AffinityDecoder',
    'AffinityDistiller',
    'AffinityMerge',
    'Backbone',
    'CLIPEncoder',
    'CLIPQuestion',
    'ColumnFindings',
    'ColumnWords',
    'Concatenation',
    'DETRSemantic',
    'DETRWords',
    'DINOv2Affinity',
    'DINOv2Encoder',
    'Detector',
    'DistilledAffinity',
    'DropPadding',
    'Encoder',
    'EncoderBackbone',
    'Family',
    'FindingSource',
    'Fusion',
    'GroundingDINODetector',
    'GroundingDINOSemantic',
    'HFCausalLM',
    'HFDetector',
    'HFSegmenter',
    'HeadSegmenter',
    'HeadSemantic',
    'Hint',
    'HoP',
    'HoPDataPreprocessor',
    'JointCrossAttention',
    'LLMQuestion',
    'MLPAdapter',
    'MMDetDetector',
    'MMPretrainAffinity',
    'MMPretrainEncoder',
    'MMSegSegmenter',
    'Mask2FormerSemantic',
    'OpenMMLabSemantic',
    'ParallelCrossAttention',
    'PixelShuffleAdapter',
    'Pretrained',
    'QueryHint',
    'Reducer',
    'SceneWords',
    'Segmenter',
    'SelfCrossAttention',
    'SequentialCrossAttention',
    'SigLIPEncoder',
    'VLMAdapter',
    'VLMEncoder',
    'VLMLanguageModel',
    'ViTDetPyramid',
    'WordHint',
]
