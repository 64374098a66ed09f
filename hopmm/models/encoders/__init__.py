from hopmm.models.encoders.base import Encoder
from hopmm.models.encoders.clip import CLIPEncoder
from hopmm.models.encoders.qwen3_vl import Qwen3VLEncoder
from hopmm.models.encoders.siglip import SigLIPEncoder
from hopmm.models.encoders.towers import DINOv2Encoder, MMPretrainEncoder

__all__ = [
    'CLIPEncoder',
    'DINOv2Encoder',
    'Encoder',
    'MMPretrainEncoder',
    'Qwen3VLEncoder',
    'SigLIPEncoder',
]
