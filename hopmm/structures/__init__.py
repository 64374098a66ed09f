"""The types that cross folders."""

from hopmm.findings import Finding
from hopmm.media.frame import Frame
from hopmm.structures.context import Context
from hopmm.structures.region import Region
from hopmm.structures.sample import Clip, Listener, Prediction, Progress, Sample
from hopmm.structures.tokens import Features, Tokens
from hopmm.structures.view import NativeView, View

__all__ = [
    'Clip',
    'Context',
    'Features',
    'Finding',
    'Frame',
    'Listener',
    'NativeView',
    'Prediction',
    'Progress',
    'Region',
    'Sample',
    'Tokens',
    'View',
]
