"""Efficient HoP: two light heads on the encoder's own features, and how each is trained."""

from hopmm.models.efficient.decoder import AffinityDecoder
from hopmm.models.efficient.distiller import AffinityDistiller
from hopmm.models.efficient.findings import HeadSegmenter
from hopmm.models.efficient.hints import DistilledAffinity, HeadSemantic
from hopmm.models.efficient.segmentation import EncoderBackbone, ViTDetPyramid

__all__ = [
    'AffinityDecoder',
    'AffinityDistiller',
    'DistilledAffinity',
    'EncoderBackbone',
    'HeadSegmenter',
    'HeadSemantic',
    'ViTDetPyramid',
]
