from hopmm.models.adapters import Adapter, MLPAdapter, PixelShuffleAdapter
from hopmm.models.checkpoints.pretrained import Backbone, Pretrained
from hopmm.models.encoders import CLIPEncoder, Encoder, SigLIPEncoder
from hopmm.models.fusions import (
    Concatenation,
    Fusion,
    JointCrossAttention,
    ParallelCrossAttention,
    SelfCrossAttention,
    SequentialCrossAttention,
)
from hopmm.models.hints import DETRSemantic, DINOv2Affinity, Hint, LLMQuestion, Mask2FormerSemantic
from hopmm.models.hop import HoP, HoPDataPreprocessor
from hopmm.models.llms import LLM, HFCausalLM

__all__ = [
    'LLM',
    'Adapter',
    'Backbone',
    'CLIPEncoder',
    'Concatenation',
    'DETRSemantic',
    'DINOv2Affinity',
    'Encoder',
    'Fusion',
    'HFCausalLM',
    'Hint',
    'HoP',
    'HoPDataPreprocessor',
    'JointCrossAttention',
    'LLMQuestion',
    'MLPAdapter',
    'Mask2FormerSemantic',
    'ParallelCrossAttention',
    'PixelShuffleAdapter',
    'Pretrained',
    'SelfCrossAttention',
    'SequentialCrossAttention',
    'SigLIPEncoder',
]
