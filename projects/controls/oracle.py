from typing import Any

import numpy as np
import torch
from mmcv.transforms import BaseTransform
from PIL import Image
from torch import nn

from hopmm.models import Hint, WordHint
from hopmm.models.hints.semantic import as_sentence
from hopmm.registry import HINTS, TRANSFORMS
from hopmm.structures import Context, Features, Tokens
from projects.controls.label_maps import label_map_of

_CLASSES, _SIDES = 11, 2
_ASKED = {5: 'tree', 6: 'sign', 7: 'fence', 8: 'car', 9: 'pedestrian', 10: 'cyclist'}
PHRASES = {
    half * _CLASSES + label: f'{name} on the {side}'
    for half, side in enumerate(['left', 'right'])
    for label, name in _ASKED.items()
}
"""The oracle's phrases, keyed by their index in the list of areas."""
_COLUMN = 'label_areas'


@TRANSFORMS.register_module()
class LoadLabelAreas(BaseTransform):
    """Adds the share of the frame that each of CamVid's classes covers, on the left and right."""

    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        with Image.open(label_map_of(results['footage'].files[0])) as file:
            labels = np.asarray(file)
        halves = np.array_split(labels, _SIDES, axis=1)
        counts = [np.bincount(half.ravel(), minlength=_CLASSES)[:_CLASSES] for half in halves]
        areas = (np.concatenate(counts) / labels.size).tolist()
        return {**results, 'fields': {**results['fields'], _COLUMN: areas}}


@HINTS.register_module()
class OracleHint(Hint):
    """A positive control: one token per class and side, which says whether the class is there.

    It reads the test set's labels, so its score is not comparable with a real model's.

    Args:
        width: The width of the tokens.
    """

    reads, reads_columns = ('fields',), (_COLUMN,)

    def __init__(self, width: int = 256) -> None:
        super().__init__()
        self.out_width = width
        self.tokens = nn.Parameter(torch.randn(_SIDES * _CLASSES, width))

    def forward(self, features: Features, context: Context) -> Tokens:
        # A question from outside the data set has no labels, and gets no tokens.
        unknown = [torch.nan] * len(self.tokens)
        rows = [fields.get(_COLUMN, unknown) for fields in context.fields]
        areas = torch.tensor(rows, device=context.device)
        signs = torch.where(areas > 0, 1, -1)
        return Tokens(signs[..., None] * self.tokens, ~areas.isnan())


@HINTS.register_module()
class OracleWords(WordHint):
    """`OracleHint`'s information as text, for the classes that the questions ask about."""

    reads, reads_columns = ('fields',), (_COLUMN,)

    def __init__(self, text_width: int) -> None:
        super().__init__()
        self.out_width = text_width

    def describe(self, features: Features, context: Context) -> list[str]:
        rows = (fields.get(_COLUMN) for fields in context.fields)
        return [as_sentence(PHRASES[n] for n in PHRASES if areas and areas[n]) for areas in rows]
