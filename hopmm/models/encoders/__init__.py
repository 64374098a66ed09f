from hopmm.models.encoders.base import Encoder
from hopmm.models.encoders.clip import CLIPEncoder
from hopmm.models.encoders.siglip import SigLIPEncoder

__all__ = ['CLIPEncoder', 'Encoder', 'SigLIPEncoder']
