"""Findings from transformers' detectors and segmenters, through their own image processors."""

import json
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from torch import Tensor

from hopmm.errors import UserError
from hopmm.models.hints.semantic import ROAD_THINGS, GroundingDINOSemantic
from hopmm.models.pretrained.hub import read_architecture, reading
from hopmm.models.pretrained.modules import Backbone
from hopmm.models.sources.base import Detector, FindingSource, Segmenter
from hopmm.readers.findings.masks import MASK_SIZE
from hopmm.registry import SOURCES
from hopmm.structures import Context, Frame, Rendering, View
from hopmm.utils.compat.transformers_building import quiet_transformers

_NOT_WEIGHTS = ('num_batches_tracked', 'relative_position_index', 'criterion.')


def _process(processor: Any, frame: Frame) -> dict[str, np.ndarray]:
    """Preprocesses a frame into the model's inputs, as a batch of one."""
    inputs = processor(Image.fromarray(frame.pixels), return_tensors='pt')
    return {name: tensor.numpy() for name, tensor in inputs.items()}


class _ProcessedModel(FindingSource):
    tasks: Sequence[str]
    """The names of transformers' auto mappings in which the model class is looked up."""

    def __init__(
        self,
        pretrained: str | None,
        architecture: Mapping | str | None = None,
        processor: Mapping | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        settings = read_architecture(pretrained, architecture)
        model_class, config = self._choose_model(settings, pretrained or 'architecture')
        self.teacher = Backbone(model_class, config, pretrained, ignored=_NOT_WEIGHTS)
        home = architecture if isinstance(architecture, str) else pretrained
        self.processor, complete = _build_processor(home, processor or {})
        self.settings_from_files = {'processor': complete}
        self._rendering = partial(_process, self.processor)

    def read_classes(self) -> Sequence[str]:
        names = self.teacher.model.config.id2label
        return [names.get(number, f'class {number}') for number in range(max(names) + 1)]

    def renderings(self, view: View) -> Sequence[Rendering]:
        return [self._rendering]

    def run(self, context: Context) -> Any:
        return self.teacher(**context.render(self._rendering)[0])

    def _choose_model(self, settings: dict, where: str) -> tuple[Any, Any]:
        kind = settings.pop('model_type', None)
        if kind not in transformers.CONFIG_MAPPING:
            raise UserError(f'{where}: transformers has no model_type {kind!r}')
        config_class = transformers.CONFIG_MAPPING[kind]
        settings['use_pretrained_backbone'] = False  # it would be downloaded, and then overwritten
        for task in self.tasks:
            if config_class in (models := getattr(transformers, task)):
                return models[config_class], config_class(**settings)
        raise UserError(f'{where} holds a {kind} model, which {type(self).__name__} cannot run')


@SOURCES.register_module()
class HFDetector(_ProcessedModel, Detector):
    """Findings from any model that `AutoModelForObjectDetection` opens: DETR, RT-DETR, YOLOS, etc.

    Args:
        pretrained: A hub name or a local folder. None gives random weights, and needs
            `architecture`.
        **options: `architecture`, a dict of the transformers config with its `model_type`, for
            random weights; `processor`, overrides for the image processor's settings, such as
            `size`; and the arguments of `FindingSource`.
    """

    tasks = ('MODEL_FOR_OBJECT_DETECTION_MAPPING',)

    def __init__(self, pretrained: str | None = 'facebook/detr-resnet-50', **options: Any) -> None:
        super().__init__(pretrained, **options)

    def detect(self, context: Context) -> tuple[Tensor, Tensor, Tensor]:
        (found,) = self.processor.post_process_object_detection(
            self.run(context), threshold=0, target_sizes=[context.frames[0].pixels.shape[:2]]
        )
        return found['boxes'], found['scores'], found['labels']


@SOURCES.register_module()
class HFSegmenter(_ProcessedModel, Segmenter):
    """Findings from transformers' semantic or universal segmenters: Mask2Former, SegFormer, etc.

    All its findings have a score of 1.

    Args:
        pretrained: A hub name or a local folder. None gives random weights, and needs
            `architecture`.
        **options: `architecture` and `processor`, as for `HFDetector`, and the arguments of
            `FindingSource`.
    """

    tasks = ('MODEL_FOR_SEMANTIC_SEGMENTATION_MAPPING', 'MODEL_FOR_UNIVERSAL_SEGMENTATION_MAPPING')

    def __init__(
        self,
        pretrained: str | None = 'facebook/mask2former-swin-large-cityscapes-semantic',
        **options: Any,
    ) -> None:
        super().__init__(pretrained, **options)

    def segment(self, context: Context) -> Tensor:
        output = self.run(context)
        return self.processor.post_process_semantic_segmentation(output, [MASK_SIZE])[0]


@SOURCES.register_module()
class GroundingDINODetector(Detector):
    """Findings from GroundingDINO, an open-vocabulary detector.

    Args:
        pretrained: A hub name or a local folder. None gives random weights, and needs
            `architecture`.
        architecture: A dict of the model's transformers config, or the name of a model that has
            that config. By default, the config of `pretrained`.
        classes: The phrases to detect. By default, Cityscapes' vehicles, people, lights and signs.
        image_size: The (height, width) that a frame is scaled to fit, with its aspect ratio kept.
        min_score: Findings with a lower score are left out.
        **options: The other arguments of `FindingSource`.
    """

    unused_by_extract = ('names', 'labels', 'min_score', 'min_area')

    def __init__(
        self,
        pretrained: str | None = 'IDEA-Research/grounding-dino-tiny',
        architecture: Mapping | str | None = None,
        classes: Sequence[str] = ROAD_THINGS,
        image_size: Sequence[int] = (800, 1333),
        min_score: float = 0.3,
        **options: Any,
    ) -> None:
        super().__init__(classes=classes, min_score=min_score, **options)
        self.queries = GroundingDINOSemantic(
            pretrained, architecture, classes, 1, image_size, False
        )
        self.queries.top_k = self.queries.teacher.model.config.num_queries
        self.tokenizer = self.queries.tokenizer

    def renderings(self, view: View) -> Sequence[Rendering]:
        return self.queries.renderings(view)

    def detect(self, context: Context) -> tuple[Tensor, Tensor, Tensor]:
        found = self.queries.find_regions(context)
        height, width = context.frames[0].pixels.shape[:2]
        boxes = torch.tensor([each.box for each in found]) * torch.tensor([width, height] * 2)
        labels = [self.classes.index(each.label) for each in found]
        return boxes, torch.tensor([each.score for each in found]), torch.tensor(labels)


def _build_processor(home: str | None, changes: Mapping) -> tuple[Any, dict]:
    """Returns the image processor and its settings. If `changes` has its type, no file is read."""
    settings = json.loads(json.dumps(changes))
    name = settings.get('image_processor_type')
    if name is None and home is None:
        raise UserError("give `pretrained`, or `processor` with its 'image_processor_type'")
    if name is None:
        with reading(str(home)), quiet_transformers():
            own = transformers.AutoImageProcessor.from_pretrained(home, trust_remote_code=False)
        complete = json.loads(own.to_json_string())
        if unknown := settings.keys() - complete.keys():
            raise UserError(
                f'processor has no {min(unknown)!r}, only {", ".join(sorted(complete))}'
            )
        settings, name = complete | settings, complete['image_processor_type']
    if 'ImageProcessor' not in str(name) or not hasattr(transformers, name):
        raise UserError(f'transformers has no image processor {name!r}')
    with quiet_transformers():
        return getattr(transformers, name).from_dict(dict(settings)), settings
