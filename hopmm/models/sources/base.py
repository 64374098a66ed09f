"""The base classes of finding sources, such as detectors and segmenters."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import interpolate, pad

from hopmm.errors import UserError, some_of
from hopmm.models.encoders import Encoder
from hopmm.models.token_source import Extractor
from hopmm.readers.findings.finding import Finding, Found
from hopmm.readers.findings.geometry import area_of
from hopmm.readers.findings.masks import MASK_SIZE, split_label_map
from hopmm.structures import Context, Features, Frame

MAX_DETECTIONS = 300
"""The most boxes that are kept for a frame. The least confident are dropped."""


class FindingSource(Extractor):
    """The base class of finding sources, which tell `SceneWords` what is in each frame.

    Implement `find`, and register the class in `SOURCES`. Put costly frozen work in `extract`,
    whose results are cached. For a model that gives boxes or a label map, subclass `Detector` or
    `Segmenter`, which implement both methods.

    Args:
        names: Maps a label to the word to use for it, or to None to leave it out.
        labels: The only labels to keep, before `names` applies. By default, all.
        classes: The labels by class index, which replace those of the model or the file.
        min_score: Findings with a lower score are left out.
        min_area: Findings that cover at most this fraction of the frame are left out.

    Examples:
        >>> import torch
        >>> from hopmm.models import FindingSource
        >>> from hopmm.structures import Context, Finding, Frame, View
        >>> class Radar(FindingSource):
        ...     def find(self, features, context):
        ...         ahead = Finding('vehicle', box=(0.4, 0.5, 0.6, 0.7), distance=12.0)
        ...         return [[ahead] for _ in context.frames]
        >>> context = Context(View('pad', 64, 8), torch.device('cpu'), {'frames': [Frame.blank()]})
        >>> [[finding]] = Radar(names={'vehicle': 'car'})({}, context)
        >>> finding.label, finding.distance
        ('car', 12.0)
    """

    unused_by_extract: Collection[str] = ('names', 'labels', 'classes', 'min_score', 'min_area')

    def __init__(
        self,
        names: Mapping[str, str | None] | None = None,
        labels: Sequence[str] | None = None,
        classes: Sequence[str] | None = None,
        min_score: float = 0.5,
        min_area: float = 0.0,
    ) -> None:
        super().__init__()
        for key, share in {'min_score': min_score, 'min_area': min_area}.items():
            if not isinstance(share, int | float) or not 0 <= share <= 1:
                raise UserError(f'{key} must be from 0 to 1, not {share!r}')
        for key, words in {'labels': labels, 'classes': classes}.items():
            if words is not None and not _are_words(words):
                raise UserError(f"{key} must be a list such as ['car', 'person'], not {words!r}")
        names = {} if names is None else names
        renamed = isinstance(names, Mapping) and [w for w in names.values() if w is not None]
        if not _are_words(renamed):
            raise UserError(f"names must be a dict such as {{'person': 'walker'}}, not {names!r}")
        self.names, self.labels, self.given_classes = dict(names), labels, classes
        self.min_score, self.min_area = min_score, min_area

    def find(self, features: Features, context: Context) -> Sequence[Found]:
        """Turns the cached features into findings, before they are filtered and renamed.

        Args:
            features: What `extract` returned, with one row for each frame. Empty if there is no
                `extract`.
            context: The inputs that `reads` declares. A clip's frames are consecutive rows.

        Returns:
            A list of findings for each frame, or None for a frame that nothing is known about.
        """
        raise NotImplementedError

    def read_classes(self) -> Sequence[str]:
        """Returns the source's own labels by class index, or none if they are unknown."""
        return ()

    @cached_property
    def classes(self) -> Sequence[str]:
        """The labels by class index: the `classes` argument, or else `read_classes()`."""
        return self.given_classes or self.read_classes()

    def check_encoder(self, encoder: Encoder) -> None:
        """Checks the source once the weights are loaded.

        The default rejects unknown labels in `names` and `labels`, since a misspelt one would
        otherwise be ignored silently.

        Args:
            encoder: The model's encoder.
        """
        if self.classes and (unknown := {*self.names, *(self.labels or ())} - {*self.classes}):
            known = some_of({*self.classes}, 100)
            raise UserError(f'it has no label {some_of(unknown)}; its labels are {known}')

    def name_of(self, number: int) -> str:
        """Returns the label of a class index."""
        if not 0 <= number < len(self.classes):
            raise UserError(
                f'{type(self).__name__} has names for {len(self.classes)} classes, and found class '
                f'{number}; give them all as `classes`'
            )
        return self.classes[number]

    def forward(self, features: Features, context: Context) -> list[Found]:
        """Calls `find`, and filters and renames its findings as the constructor's options say."""
        found = self.find(features, context)
        if len(found) != len(context.frames):
            raise UserError(f'{type(self).__name__}.find must give one list for each frame')
        return [
            None if own is None else [self._renamed(f) for f in own if self._keeps(f)]
            for own in found
        ]

    def _keeps(self, finding: Finding) -> bool:
        return (
            finding.score >= self.min_score
            and (self.labels is None or finding.label in self.labels)
            and self.names.get(finding.label, '') is not None
            and area_of(finding) > self.min_area
        )

    def _renamed(self, finding: Finding) -> Finding:
        word = self.names.get(finding.label)
        label = ' '.join((word or finding.label.replace('_', ' ')).split())
        return replace(finding, label=label, source_label=word and finding.label)


class Detector(FindingSource):
    """The base class of sources that give boxes. Implement `detect` and `read_classes`.

    It takes the arguments of `FindingSource`.

    Examples:
        >>> import torch
        >>> from hopmm.models import Detector
        >>> from hopmm.structures import Context, Frame, View
        >>> class ConeDetector(Detector):
        ...     def read_classes(self):
        ...         return ['cone', 'barrier']
        ...
        ...     def detect(self, context):
        ...         boxes = torch.tensor([[16.0, 32.0, 32.0, 64.0]])  # in a 64 x 64 frame
        ...         return boxes, torch.tensor([0.9]), torch.tensor([0])
        >>> context = Context(View('pad', 64, 8), torch.device('cpu'), {'frames': [Frame.blank()]})
        >>> detector = ConeDetector()
        >>> [[finding]] = detector(detector.extract(context), context)
        >>> finding.label, finding.box
        ('cone', (0.25, 0.5, 0.5, 1.0))
    """

    def detect(self, context: Context) -> tuple[Tensor, Tensor, Tensor]:
        """Detects the objects in one frame. It runs without autocast, and its results are cached.

        Args:
            context: The inputs of a single frame, which is `context.frames[0]`.

        Returns:
            The boxes, `(N, 4)`, as (left, top, right, bottom) in the frame's pixels.
            Their scores, `(N,)`.
            Their class indices, `(N,)`.
        """
        raise NotImplementedError

    def extract(self, context: Context) -> Features:
        with in_fp32(context):
            return frame_by_frame(lambda one: pack_boxes(one.frames[0], *self.detect(one)), context)

    def find(self, features: Features, context: Context) -> list[list[Finding]]:
        return unpack_boxes(features, self)


class Segmenter(FindingSource):
    """The base class of sources that give a label map. Implement `segment` and `read_classes`.

    It takes the arguments of `FindingSource`.

    Examples:
        >>> import torch
        >>> from hopmm.models import Segmenter
        >>> from hopmm.structures import Context, Frame, View
        >>> class Halves(Segmenter):
        ...     def read_classes(self):
        ...         return ['sky', 'road']
        ...
        ...     def segment(self, context):
        ...         return torch.tensor([[0, 0], [1, 1]])
        >>> context = Context(View('pad', 64, 8), torch.device('cpu'), {'frames': [Frame.blank()]})
        >>> segmenter = Halves()
        >>> [findings] = segmenter(segmenter.extract(context), context)
        >>> sorted(finding.label for finding in findings)
        ['road', 'sky']
    """

    def segment(self, context: Context) -> Tensor:
        """Segments one frame. Its results are cached.

        Args:
            context: The inputs of a single frame, which is `context.frames[0]`.

        Returns:
            Class probabilities, `(classes, H, W)`, or class indices, `(H, W)`, where a negative
                index means no class. They cover the whole frame, at any resolution.
        """
        raise NotImplementedError

    def extract(self, context: Context) -> Features:
        return frame_by_frame(lambda one: pack_map(self.segment(one)), context)

    def find(self, features: Features, context: Context) -> Sequence[Found]:
        return unpack_maps(features, self)


def pack_boxes(frame: Frame, boxes: Tensor, scores: Tensor, labels: Tensor) -> Features:
    """Packs one frame's detections into a tensor of fixed size. Padding rows have a score of 0."""
    height, width = frame.pixels.shape[:2]
    shares = (boxes.float() / boxes.new_tensor([width, height] * 2).float()).clamp(0, 1)
    rows = torch.cat([shares, scores.float()[:, None], labels.float()[:, None]], dim=1)
    rows = rows[scores.argsort(descending=True, stable=True)[:MAX_DETECTIONS]]
    return {'detections': pad(rows, (0, 0, 0, MAX_DETECTIONS - len(rows)))}  # (300, 6)


def unpack_boxes(features: Features, source: FindingSource) -> list[list[Finding]]:
    return [
        [
            Finding(source.name_of(int(label)), score, (left, top, right, bottom))
            for left, top, right, bottom, score, label in rows
            if score > 0 and score >= source.min_score
        ]
        for rows in features['detections'].tolist()
    ]


def pack_map(segmentation: Tensor) -> Features:
    """Packs what `Segmenter.segment` returns for the cache. A negative class means no class."""
    batch = segmentation[None].float()
    if segmentation.ndim == 2:
        labels = interpolate(batch[None], MASK_SIZE, mode='nearest-exact')[0, 0]
        scores = torch.ones_like(labels)
    else:
        scores, labels = interpolate(batch, MASK_SIZE, mode='bilinear')[0].max(0)
    return {'label_map': labels.short(), 'score_map': (255 * scores).round().byte()}


def as_probabilities(scores: Tensor, head: Any) -> Tensor:
    """Normalises the `(classes, H, W)` scores of an mmsegmentation decode head to probabilities."""
    if hasattr(head, 'num_queries'):  # a mask classifier sums its queries' probabilities
        return scores / scores.sum(dim=0).clamp(min=1e-9)
    return scores.softmax(dim=0)


def unpack_maps(features: Features, source: FindingSource) -> list[list[Finding]]:
    def name_of(number: int) -> str | None:
        return None if number < 0 else source.name_of(number)

    maps = zip(*(features[key].cpu().numpy() for key in ('label_map', 'score_map')), strict=True)
    return [split_label_map(labels, name_of, scores / 255) for labels, scores in maps]


def in_fp32(context: Context) -> torch.autocast:
    """Turns autocast off, since bf16 would round a box's corners by several pixels."""
    return torch.autocast(context.device.type, enabled=False)


def frame_by_frame(extract: Callable[[Context], Features], context: Context) -> Features:
    frames = [extract(context.take([row])) for row in range(len(context.frames))]
    return {key: torch.stack([each[key] for each in frames]) for key in frames[0]}


def _are_words(words: Any) -> bool:
    return isinstance(words, list | tuple) and all(isinstance(w, str) and w.strip() for w in words)
