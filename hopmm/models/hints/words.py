"""Hints that tell the LLM what is in a frame, in words. They are not in the paper."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from hopmm.errors import UserError
from hopmm.models.hints.base import Hint
from hopmm.models.hints.semantic import DETRSemantic
from hopmm.registry import HINTS
from hopmm.structures import Context, Features, Region, Tokens

_ROAD_WORDS = {
    **dict.fromkeys(['car', 'truck', 'bus'], 'car'),
    **dict.fromkeys(['bicycle', 'motorcycle'], 'cyclist'),
    'person': 'pedestrian',
    'traffic light': 'traffic light',
    'stop sign': 'sign',
}


class WordHint(Hint):
    """A text for each frame, which passes the fusion by and follows the frame's tokens.

    The LLM can already match words to a question, so there is no projection to learn. Set
    `out_width` to `text_width`, and write `describe`.
    """

    def describe(self, features: Features, context: Context) -> list[str]:
        raise NotImplementedError

    def forward(self, features: Features, context: Context) -> Tokens:
        texts = self.describe(features, context)
        if isinstance(texts, str) or not all(isinstance(text, str) for text in texts):
            raise UserError(f'{type(self).__name__}.describe must give a list of one text a frame')
        return replace(context.embed_texts(texts), details=texts)


@HINTS.register_module()
class DETRWords(WordHint, DETRSemantic):
    """What DETR finds in each half of the frame: ` car on the left, cyclist on the right.`

    Args:
        names: For each label to be told, the word that the questions use. None tells all as is.
        min_confidence: What DETR is less sure of goes untold.
    """

    unused_by_extract = ('text_width', 'names', 'min_confidence')

    def __init__(
        self,
        text_width: int,
        pretrained: str | None = 'facebook/detr-resnet-50',
        architecture: Mapping | str | None = None,
        top_k: int = 16,
        image_size: Sequence[int] = (800, 1333),
        names: Mapping[str, str] | None = _ROAD_WORDS,
        min_confidence: float = 0.9,
    ) -> None:
        super().__init__(pretrained, architecture, top_k, image_size, label_embedding=False)
        if not isinstance(min_confidence, int | float) or not 0 <= min_confidence <= 1:
            raise UserError(f'min_confidence must be from 0 to 1, not {min_confidence!r}')
        self.out_width, self.min_confidence = text_width, min_confidence
        self.words = _words_for(self.name_labels(), names)

    def describe(self, features: Features, context: Context) -> list[str]:
        detr, queries = self.teacher.model, features['queries']
        confidence = self.probabilities(detr.class_labels_classifier(queries).float()).amax(-1)
        boxes = detr.bbox_predictor(queries).float().sigmoid()
        rows = (x.tolist() for x in (features['labels'], confidence, boxes))
        return list(map(self._sentence, *rows))

    def find_regions(self, context: Context) -> list[Region]:
        words = {self.name_labels()[number]: word for number, word in self.words.items()}
        return [
            replace(region, label=words[region.label])
            for region in super().find_regions(context)
            if region.label in words and region.score >= self.min_confidence
        ]

    def _sentence(self, labels: list[int], scores: list[float], boxes: list[list[float]]) -> str:
        phrases = set()
        for label, score, (centre, _, width, _) in zip(labels, scores, boxes, strict=True):
            if label in self.words and score >= self.min_confidence:
                reaches = {'left': centre - width / 2 < 0.5, 'right': centre + width / 2 > 0.5}
                phrases |= {f'{self.words[label]} on the {s}' for s in reaches if reaches[s]}
        return as_sentence(phrases)


def as_sentence(phrases: Iterable[str]) -> str:
    return f' {", ".join(sorted(phrases)) or "nothing"}.'


def _words_for(labels: Sequence[str], names: Mapping[str, str] | None) -> dict[int, str]:
    if names is None:
        return dict(enumerate(labels))
    words = list(names.values()) if isinstance(names, Mapping) else []
    if not words or not all(isinstance(word, str) and word.strip() for word in words):
        raise UserError(f"names must be a dict such as {{'person': 'pedestrian'}}, not {names!r}")
    if unknown := [label for label in names if label not in labels]:
        raise UserError(
            f'the detector has no label {unknown[0]!r}; set `names` to None, or to words for some '
            f'of {", ".join(sorted({*labels}))}'
        )
    return {number: names[label] for number, label in enumerate(labels) if label in names}
