"""The data structures that hopmm's packages and plugins pass to one another."""

from hopmm.media.frame import Frame
from hopmm.readers.findings import Finding
from hopmm.structures.batch import PreparedBatch
from hopmm.structures.context import Context
from hopmm.structures.sample import (
    Clip,
    Listener,
    Prediction,
    Progress,
    Sample,
    Sampling,
    TokenLogProb,
)
from hopmm.structures.tokens import Features, Tokens
from hopmm.structures.view import FittedInBox, InView, NativeView, Rendering, View

__all__ = [
    'Clip',
    'Context',
    'Features',
    'Finding',
    'FittedInBox',
    'Frame',
    'InView',
    'Listener',
    'NativeView',
    'Prediction',
    'PreparedBatch',
    'Progress',
    'Rendering',
    'Sample',
    'Sampling',
    'TokenLogProb',
    'Tokens',
    'View',
]
