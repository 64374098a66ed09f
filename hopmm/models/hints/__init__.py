from hopmm.models.hints.affinity import DINOv2Affinity, MMPretrainAffinity
from hopmm.models.hints.base import Hint
from hopmm.models.hints.openmmlab import OpenMMLabSemantic
from hopmm.models.hints.queries import QueryHint
from hopmm.models.hints.question import CLIPQuestion, LLMQuestion
from hopmm.models.hints.semantic import DETRSemantic, GroundingDINOSemantic, Mask2FormerSemantic
from hopmm.models.hints.words import DETRWords, WordHint

__all__ = [
    'CLIPQuestion',
    'DETRSemantic',
    'DETRWords',
    'DINOv2Affinity',
    'GroundingDINOSemantic',
    'Hint',
    'LLMQuestion',
    'MMPretrainAffinity',
    'Mask2FormerSemantic',
    'OpenMMLabSemantic',
    'QueryHint',
    'WordHint',
]
