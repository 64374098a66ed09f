"""Hints that tell the LLM what is in a frame, in words. They are not in the paper."""

from collections.abc import Iterable, Mapping, Sequence

from hopmm.errors import UserError
from hopmm.models.hints.base import Hint
from hopmm.models.hints.semantic import DETRSemantic
from hopmm.registry import HINTS
from hopmm.structures import Context, Features, Tokens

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
        return context.embed_texts(self.describe(features, context))


@HINTS.register_module()
class DETRWords(WordHint, DETRSemantic):
    """What DETR finds in each half of the frame: ` car on the left, cyclist on the right.`

    Args:
        names: For each label to be told, the word that the questions use. None tells all as is.
        min_confidence: What DETR is less sure of goes untold.
    """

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
            f'names: the detector has no label {unknown[0]!r}, only {", ".join(sorted({*labels}))}'
        )
    return {number: names[label] for number, label in enumerate(labels) if label in names}
