from hopmm.models.hints.affinity import DINOv2Affinity
from hopmm.models.hints.base import Hint
from hopmm.models.hints.question import LLMQuestion
from hopmm.models.hints.semantic import DETRSemantic, Mask2FormerSemantic

__all__ = ['DETRSemantic', 'DINOv2Affinity', 'Hint', 'LLMQuestion', 'Mask2FormerSemantic']
