"""Semantic hints from transformers' detectors and segmenters, and DETR's in words."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import (
    DetrConfig,
    DetrForObjectDetection,
    GroundingDinoConfig,
    GroundingDinoForObjectDetection,
    Mask2FormerConfig,
    Mask2FormerForUniversalSegmentation,
)
from transformers.image_utils import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

from hopmm.errors import UserError
from hopmm.models.hints.base import WordHint
from hopmm.models.hints.queries import QueryHint, check_box, fitted_images
from hopmm.models.llms.templates import build_byte_tokenizer
from hopmm.models.pretrained.hub import read_architecture, read_tokenizer
from hopmm.models.pretrained.modules import Backbone
from hopmm.registry import HINTS
from hopmm.structures import Context, Features, Finding, FittedInBox, Rendering, View
from hopmm.structures.tokens import to_device
from hopmm.structures.view import standardize

ROAD_THINGS = (
    *('car', 'truck', 'bus', 'train', 'motorcycle', 'bicycle', 'person', 'rider'),
    *('traffic light', 'traffic sign'),
)
_CLS, _SEP, _FULL_STOP = 101, 102, 1012  # BERT ids that delimit GroundingDINO's phrases
_ROAD_WORDS = {
    **dict.fromkeys(['car', 'truck', 'bus'], 'car'),
    **dict.fromkeys(['bicycle', 'motorcycle'], 'cyclist'),
    'person': 'pedestrian',
    'traffic light': 'traffic light',
    'stop sign': 'sign',
}


class QuerySemantic(QueryHint):
    """The base class of Semantic hints from a transformers model. Implement `run_teacher`.

    Args:
        teacher: The frozen model.
        top_k: How many of the most confident queries to keep for each frame.
        image_size: The (height, width) that a frame is scaled to fit, with its aspect ratio kept.
        label_embedding: Whether to add a learnt embedding of each query's label to the query.
    """

    size_multiple = 1

    def __init__(
        self,
        teacher: Backbone,
        top_k: int,
        image_size: Sequence[int],
        label_embedding: bool = True,
    ) -> None:
        config = teacher.model.config
        super().__init__(
            config.num_queries, config.hidden_size, config.num_labels, top_k, label_embedding
        )
        self.teacher = teacher
        # The teacher must come first: the fingerprint in saved answers depends on tensor order.
        self._modules = {'teacher': teacher, **self._modules}
        self.image_size = check_box(image_size)

    def run_teacher(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Runs the frozen model.

        Args:
            pixels: Images normalised with ImageNet's statistics, `(F, 3, H, W)`.

        Returns:
            The queries, `(F, queries, D)`.
            Their class logits, `(F, queries, classes)`.
        """
        raise NotImplementedError

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.softmax(-1)[..., :-1]  # "no object" is last

    def name_labels(self) -> Sequence[str]:
        return [name for _, name in sorted(self.teacher.model.config.id2label.items())]

    def shapes_in(self, output: Any) -> Tensor | None:
        return getattr(output, 'pred_boxes', getattr(output, 'masks_queries_logits', None))

    def renderings(self, view: View) -> Sequence[Rendering]:
        return [FittedInBox(tuple(self.image_size), self.size_multiple)]

    def find_queries(self, context: Context) -> tuple[Tensor, Tensor]:
        images = fitted_images(context, self.image_size, self.size_multiple)
        queries, logits = self.run_teacher(
            standardize(images, IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD)
        )
        return queries, self.probabilities(logits.float())


@HINTS.register_module()
class DETRSemantic(QuerySemantic):
    """The Semantic hint from DETR: its most confident object queries.

    Args:
        pretrained: A hub name or a local folder. None gives random weights, and needs
            `architecture`.
        architecture: A dict of the model's transformers config, or the name of a model that has
            that config. By default, the config of `pretrained`.
        top_k: How many of the most confident queries to keep for each frame.
        image_size: The (height, width) that a frame is scaled to fit, with its aspect ratio kept.
        label_embedding: Whether to add a learnt embedding of each query's label to the query.
    """

    def __init__(
        self,
        pretrained: str | None = 'facebook/detr-resnet-50',
        architecture: Mapping | str | None = None,
        top_k: int = 16,
        image_size: Sequence[int] = (800, 1333),
        label_embedding: bool = True,
    ) -> None:
        settings = read_architecture(pretrained, architecture, families=('detr',))
        # Otherwise transformers 4 downloads an ImageNet ResNet, only to overwrite it.
        config = DetrConfig(**{**settings, 'use_pretrained_backbone': False})
        ignored = ['num_batches_tracked']
        teacher = Backbone(DetrForObjectDetection, config, pretrained, ignored=ignored)
        super().__init__(teacher, top_k, image_size, label_embedding)

    def run_teacher(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        output = self.teacher(pixel_values=pixels)
        return output.last_hidden_state, output.logits


@HINTS.register_module()
class Mask2FormerSemantic(QuerySemantic):
    """The Semantic hint from Mask2Former: its most confident mask queries.

    Args:
        pretrained: A hub name or a local folder. None gives random weights, and needs
            `architecture`.
        architecture: A dict of the model's transformers config, or the name of a model that has
            that config. By default, the config of `pretrained`.
        top_k: How many of the most confident queries to keep for each frame.
        image_size: The (height, width) that a frame is scaled to fit. The default is above
            Mask2Former's usual 384 pixels, at which distant objects would vanish.
        label_embedding: Whether to add a learnt embedding of each query's label to the query.
    """

    size_multiple = 32

    def __init__(
        self,
        pretrained: str | None = 'facebook/mask2former-swin-large-cityscapes-semantic',
        architecture: Mapping | str | None = None,
        top_k: int = 16,
        image_size: Sequence[int] = (512, 1024),
        label_embedding: bool = True,
    ) -> None:
        settings = read_architecture(pretrained, architecture, families=('mask2former',))
        config = Mask2FormerConfig(**settings)
        ignored = ['relative_position_index', 'criterion.']
        teacher = Backbone(Mask2FormerForUniversalSegmentation, config, pretrained, ignored=ignored)
        super().__init__(teacher, top_k, image_size, label_embedding)

    def run_teacher(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        output = self.teacher(pixel_values=pixels)
        return output.transformer_decoder_last_hidden_state, output.class_queries_logits


@HINTS.register_module()
class GroundingDINOSemantic(QuerySemantic):
    """The Semantic hint from GroundingDINO: its most confident queries for the given classes.

    A query's score for a class is that of the phrase's best-matching token.

    Args:
        pretrained: A hub name or a local folder. None gives random weights, and needs
            `architecture`.
        architecture: A dict of the model's transformers config, or the name of a model that has
            that config. By default, the config of `pretrained`.
        classes: The phrases to detect. By default, Cityscapes' vehicles, people, lights and signs.
        top_k: How many of the most confident queries to keep for each frame.
        image_size: The (height, width) that a frame is scaled to fit, with its aspect ratio kept.
        label_embedding: Whether to add a learnt embedding of each query's label to the query.
    """

    def __init__(
        self,
        pretrained: str | None = 'IDEA-Research/grounding-dino-tiny',
        architecture: Mapping | str | None = None,
        classes: Sequence[str] = ROAD_THINGS,
        top_k: int = 16,
        image_size: Sequence[int] = (800, 1333),
        label_embedding: bool = True,
    ) -> None:
        if isinstance(classes, str) or not classes or not all(str(c).strip() for c in classes):
            raise UserError(f"classes must be a list such as ['car', 'person'], not {classes!r}")
        settings = read_architecture(pretrained, architecture, families=('grounding-dino',))
        config = GroundingDinoConfig(**settings)
        config.num_labels = len(classes)
        ignored = ['relative_position_index', 'position_ids', 'text_backbone.pooler.']
        teacher = Backbone(GroundingDinoForObjectDetection, config, pretrained, ignored=ignored)
        super().__init__(teacher, top_k, image_size, label_embedding)

        self.classes = list(classes)
        self.tokenizer = read_tokenizer(pretrained) if pretrained else build_byte_tokenizer()
        self.prompt, self.phrases = [_CLS], []
        for name in classes:
            ids = self.tokenizer.encode(name.lower(), add_special_tokens=False)
            self.phrases.append(slice(len(self.prompt), len(self.prompt) + len(ids)))
            self.prompt += [*ids, _FULL_STOP]
        self.prompt.append(_SEP)
        if len(self.prompt) > config.max_text_len:
            raise UserError(
                f'classes come to {len(self.prompt)} tokens, and the model takes '
                f'{config.max_text_len}; name fewer'
            )

    def run_teacher(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        ids = to_device([self.prompt] * len(pixels), pixels.device)
        output = self.teacher(pixel_values=pixels, input_ids=ids)
        by_class = [output.logits[..., phrase].amax(-1) for phrase in self.phrases]
        return output.last_hidden_state, torch.stack(by_class, dim=-1)

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def name_labels(self) -> Sequence[str]:
        return self.classes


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
