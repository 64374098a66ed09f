"""Hints that describe a frame to the LLM in text. They are not in the paper."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from hopmm.errors import UserError
from hopmm.models.hints.base import Hint
from hopmm.models.hints.semantic import DETRSemantic
from hopmm.registry import HINTS
from hopmm.structures import Context, Features, Finding, Tokens

_ROAD_WORDS = {
    **dict.fromkeys(['car', 'truck', 'bus'], 'car'),
    **dict.fromkeys(['bicycle', 'motorcycle'], 'cyclist'),
    'person': 'pedestrian',
    'traffic light': 'traffic light',
    'stop sign': 'sign',
}


class WordHint(Hint):
    """The base class of hints in words: a text that follows each frame's tokens in the prompt.

    The text bypasses the fusion. The LLM already understands words, so there is no projection to
    learn. Set `out_width` to the injected `text_width`, implement `describe`, and register the
    class in `HINTS`.

    Examples:
        >>> import torch
        >>> from hopmm.models import WordHint
        >>> from hopmm.structures import Context, View
        >>> class SpeedWords(WordHint):
        ...     reads, reads_columns = ('fields',), ('speed',)
        ...     per_clip = True
        ...
        ...     def __init__(self, text_width):
        ...         super().__init__()
        ...         self.out_width = text_width
        ...
        ...     def describe(self, features, context):
        ...         return [f' Speed {row.get("speed", "unknown")}.' for row in context.fields]
        >>> rows = [dict(speed=30), {}]
        >>> context = Context(View('pad', 64, 8), torch.device('cpu'), {'fields': rows})
        >>> SpeedWords(text_width=48).describe({}, context)
        [' Speed 30.', ' Speed unknown.']
    """

    def describe(self, features: Features, context: Context) -> list[str]:
        """Writes the text for each frame.

        Args:
            features: What `extract` returned, with one row for each frame. Empty if there is no
                `extract`.
            context: The inputs that `reads` declares.

        Returns:
            One text for each frame, or for each clip with `per_clip`.
        """
        raise NotImplementedError

    def forward(self, features: Features, context: Context) -> Tokens:
        texts = self.describe(features, context)
        if isinstance(texts, str) or not all(isinstance(text, str) for text in texts):
            raise UserError(f'{type(self).__name__}.describe must give a list of one text a frame')
        return replace(context.embed_texts(texts), details=texts)


@HINTS.register_module()
class DETRWords(WordHint, DETRSemantic):
    """A hint in words that lists what DETR finds in the left and right halves of a frame.

    A typical text is `car on the left, cyclist on the right.`

    Args:
        text_width: The width of the LLM's embeddings. Injected.
        pretrained: A hub name or a local folder. None gives random weights, and needs
            `architecture`.
        architecture: A dict of the model's transformers config, or the name of a model that has
            that config. By default, the config of `pretrained`.
        top_k: How many of the most confident detections to consider for each frame.
        image_size: The (height, width) that a frame is scaled to fit, with its aspect ratio kept.
        names: Maps each label to report to the word that your questions use. Other labels are left
            out. None reports every label under its own name.
        min_confidence: Detections with a lower score are left out.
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

    def find_regions(self, context: Context) -> list[Finding]:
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
