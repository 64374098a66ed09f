"""Scores, as plain functions. Nothing here imports torch or a model."""

from hopmm.evaluation.accuracy import accuracy, is_correct

__all__ = ['accuracy', 'is_correct']
