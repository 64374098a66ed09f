"""The types that cross folders."""

from hopmm.structures.context import Context
from hopmm.structures.sample import Clip, Frame, Prediction, Sample
from hopmm.structures.tokens import Features, Tokens
from hopmm.structures.view import View

__all__ = ['Clip', 'Context', 'Features', 'Frame', 'Prediction', 'Sample', 'Tokens', 'View']
