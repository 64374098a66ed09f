"""Scores and their intervals, as plain functions. Importing this does not import torch."""

from hopmm.evaluation.accuracy import accuracy, is_correct
from hopmm.evaluation.bootstrap import Estimate, Resampling
from hopmm.evaluation.llm_judge import LLMJudge
from hopmm.evaluation.measure import Measure
from hopmm.evaluation.metrics import METRIC_NAMES
from hopmm.evaluation.scoring import Scorecard, Scorer

__all__ = [
    'METRIC_NAMES',
    'Estimate',
    'LLMJudge',
    'Measure',
    'Resampling',
    'Scorecard',
    'Scorer',
    'accuracy',
    'is_correct',
]
