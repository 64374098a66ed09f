"""Scores and their intervals, as plain functions. Importing this does not import torch."""

from hopmm.evaluation.accuracy import accuracy, is_correct
from hopmm.evaluation.bootstrap import Estimate, Resampling
from hopmm.evaluation.scoring import METRIC_NAMES, Scorecard, Scorer

__all__ = [
    'METRIC_NAMES',
    'Estimate',
    'Resampling',
    'Scorecard',
    'Scorer',
    'accuracy',
    'is_correct',
]
