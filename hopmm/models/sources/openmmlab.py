"""Findings from any detector of mmdet and any segmenter of mmsegmentation."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from functools import partial
from typing import Any

from mmcv.transforms import Compose
from mmengine.config import ConfigDict
from mmengine.registry import DefaultScope
from torch import Tensor
from torchvision.ops import masks_to_boxes

from hopmm.errors import UserError, first_line
from hopmm.models.pretrained.openmmlab import ToolboxModel, read_model_config, read_test_set
from hopmm.models.sources import base
from hopmm.registry import SOURCES
from hopmm.structures import Context, Features, Finding, Frame, Rendering, View
from hopmm.utils.compat.openmmlab import import_toolbox

_PACKERS = {'mmdet': 'PackDetInputs', 'mmseg': 'PackSegInputs'}
_PANOPTIC_OFFSET = 1000  # mmdet's panoptic ids are the class, plus this times the instance


class _Predictor(ToolboxModel):
    def forward(self, packed: Mapping) -> Any:
        self.require_loaded()
        batch = {key: [value] for key, value in packed.items()}
        return self.model.test_step(batch)[0]


def _run_pipeline(pipeline: Compose, dtype: str, frame: Frame) -> dict[str, Any]:
    pixels = frame.pixels[..., ::-1].astype(dtype, order='C')  # BGR
    size = pixels.shape[:2]
    loaded = dict(img=pixels, img_shape=size, ori_shape=size, img_id=0)
    packed = pipeline({**loaded, 'scale_factor': (1.0, 1.0)})
    return {**packed, 'inputs': packed['inputs'].numpy()}


class _ToolboxSource(base.FindingSource):
    toolbox: str

    def __init__(
        self,
        architecture: Mapping | str,
        pretrained: str | None,
        pipeline: Sequence[Mapping] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        cfg = read_model_config(architecture)
        if not str(cfg.get('type')).startswith(f'{self.toolbox}.'):
            raise UserError(
                f'{type(self).__name__} takes a model of {self.toolbox}, such as '
                f'{self.toolbox}::PATH or a type {self.toolbox}.NAME; this is {cfg.get("type")!r}'
            )
        self.teacher = _Predictor(cfg, pretrained)
        self.test_set = read_test_set(architecture)
        steps = self.test_set.get('pipeline', ()) if pipeline is None else pipeline
        self.dtype = 'float32' if any(step.get('to_float32') for step in steps) else 'uint8'
        self.settings_from_files: dict[str, Any] = ConfigDict(pipeline=steps).to_dict()
        # Skip the loading steps, as the frame is in memory and has no annotations, and pack with
        # the toolbox's default step. A model may need the keys that its own step names.
        own = [s for s in steps if not any(word in str(s.get('type')) for word in ('Load', 'Pack'))]
        keys = next(({'meta_keys': s['meta_keys']} for s in steps if 'meta_keys' in s), {})
        packer = {'type': _PACKERS[self.toolbox], **keys}
        try:
            with DefaultScope.overwrite_default_scope(self.toolbox):
                self.pipeline = Compose([*_with_tuples(own), packer])
        except (AssertionError, KeyError, TypeError) as error:
            raise UserError(f'pipeline: {first_line(error)}') from error
        self._rendering = partial(_run_pipeline, self.pipeline, self.dtype)

    def renderings(self, view: View) -> Sequence[Rendering]:
        return [self._rendering]

    def read_classes(self) -> Sequence[str]:
        """Returns the checkpoint's class names, or else those of its config's dataset."""
        classes = self.teacher.read_classes() or self.test_set.get('metainfo', {}).get('classes')
        if not classes and 'type' in self.test_set:
            with DefaultScope.overwrite_default_scope(self.toolbox):
                registry = import_toolbox(self.toolbox, 'registry').DATASETS
                known = getattr(registry.get(self.test_set['type']), 'METAINFO', {})
            classes = known.get('classes')
        if not classes and self.teacher.source:
            raise UserError(f'{self.teacher.source} does not name its classes; give `classes`')
        self.settings_from_files['classes'] = list(classes or ()) or None
        return list(classes or (f'class {number}' for number in range(_PANOPTIC_OFFSET)))

    def predict(self, context: Context) -> Any:
        """The toolbox's data sample for the context's one frame, at the frame's own size."""
        packed = context.render(self._rendering)[0]
        packed['data_samples'] = deepcopy(packed['data_samples'])  # the results are written there
        with base.in_fp32(context), DefaultScope.overwrite_default_scope(self.toolbox):
            self.teacher.model.data_preprocessor.to(context.device)
            return self.teacher(packed)


@SOURCES.register_module()
class MMDetDetector(_ToolboxSource):
    """Findings from any mmdet model: its boxes, or the label map of a panoptic model.

    NMS and RoIAlign run on torchvision's kernels where mmcv has none.

    Args:
        architecture: The model's config file, such as
            `mmdet::rtmdet/rtmdet_tiny_8xb32-300e_coco.py`; or its config, with a type such as
            `mmdet.RTMDet`.
        pretrained: The model's `.pth` file. None gives random weights.
        pipeline: The transforms that resize and pad a frame. By default, the config file's test
            pipeline.
        **options: The arguments of `FindingSource`, which filter and rename the findings.
    """

    toolbox = 'mmdet'

    def extract(self, context: Context) -> Features:
        return base.frame_by_frame(self._extract_frame, context)

    def find(self, features: Features, context: Context) -> list[list[Finding]]:
        unpack = base.unpack_maps if 'label_map' in features else base.unpack_boxes
        return unpack(features, self)

    def _extract_frame(self, context: Context) -> Features:
        sample = self.predict(context)
        if 'pred_panoptic_seg' in sample:
            labels = sample.pred_panoptic_seg.sem_seg[0] % _PANOPTIC_OFFSET
            void = self.teacher.model.panoptic_fusion_head.num_classes
            return base.pack_map(labels.masked_fill(labels == void, -1))
        found = sample.pred_instances
        if 'masks' in found and not ('bboxes' in found and found.bboxes.any()):  # as in SOLO
            found = found[found.masks.flatten(1).any(dim=1)]
            found.bboxes = masks_to_boxes(found.masks)
        return base.pack_boxes(context.frames[0], found.bboxes, found.scores, found.labels)


@SOURCES.register_module()
class MMSegSegmenter(_ToolboxSource, base.Segmenter):
    """Findings from any mmsegmentation model.

    Args:
        architecture: The model's config file, as a path or as `mmseg::PATH`; or its config, with a
            type such as `mmseg.EncoderDecoder`.
        pretrained: The model's `.pth` file. None gives random weights.
        pipeline: The transforms that resize and pad a frame. By default, the config file's test
            pipeline.
        **options: The arguments of `FindingSource`, which filter and rename the findings.
    """

    toolbox = 'mmseg'

    def segment(self, context: Context) -> Tensor:
        sample = self.predict(context)
        logits = sample.seg_logits.data
        if len(logits) == 1:  # a binary model, whose threshold has been applied
            return sample.pred_sem_seg.data[0]
        return base.as_probabilities(logits, self.teacher.model.decode_head)


def _with_tuples(node: Any) -> Any:
    """Restores the sizes that an export's JSON turned into lists, which the transforms reject."""
    if isinstance(node, Mapping):
        return {key: _with_tuples(value) for key, value in node.items()}
    if not isinstance(node, list | tuple):
        return node
    are_numbers = bool(node) and all(isinstance(value, int | float) for value in node)
    return tuple(node) if are_numbers else list(map(_with_tuples, node))
