"""Efficient HoP's trained heads, as hints and as a source. They read the encoder's tokens."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from mmengine.config import ConfigDict
from safetensors import safe_open
from torch import Tensor, nn

from hopmm.config.components import build
from hopmm.errors import HopmmWarning, UserError
from hopmm.models.checkpoints.folder import LAST_CHECKPOINT, Checkpoint
from hopmm.models.efficient.distilling import AffinityDecoder
from hopmm.models.efficient.segmentation import frame_maps
from hopmm.models.encoders import Encoder
from hopmm.models.feature_cache import FeatureCache
from hopmm.models.hints.base import Hint
from hopmm.models.hints.openmmlab import QueryRecorder, blank_samples
from hopmm.models.hints.queries import QueryHint
from hopmm.models.pretrained.modules import Pretrained, pretrained_parts
from hopmm.models.pretrained.weights import Prefixes
from hopmm.models.sources.base import Segmenter, as_probabilities
from hopmm.models.token_source import run_source
from hopmm.readers.findings.finding import Found
from hopmm.readers.findings.masks import MASK_SIZE
from hopmm.registry import HINTS, MODELS, SOURCES
from hopmm.structures import Context, Features, Rendering, Tokens, View


class _Head(Pretrained):
    @property
    def companions(self) -> dict[str, Any]:
        """The stage's metadata, without the parts of its model that the hint does not build."""
        meta = Checkpoint.open(str(self.source)).meta
        model = meta['config']['model']
        head = {key: model[key] for key in ('decoder', 'neck', 'decode_head') if key in model}
        kept = {key: meta[key] for key in ('format_version', 'encoder', 'classes') if key in meta}
        kept['encoder']['source'] = 'of the export'  # keeps local paths out of the export
        return {'meta.json': {**kept, 'config': {'model': head}}}


class TrainedStage:
    """The checkpoint of an earlier stage, or with `pretrained=None` a head with random weights."""

    def __init__(self, pretrained: str | None, architecture: Mapping | None, holds: str) -> None:
        if pretrained is None and architecture is None:
            raise UserError('give `pretrained`, or `architecture` for random weights')
        try:
            self.checkpoint = Checkpoint.open(pretrained) if pretrained else None
        except UserError as error:
            raise UserError(f'{error} (tools/train_stages.py trains the heads first)') from error
        meta = self.checkpoint.meta if self.checkpoint else {}
        is_work_folder = Path(pretrained or '', LAST_CHECKPOINT).is_file()
        if is_work_folder and meta.get('iter', 0) < meta.get('max_iters', 0):
            raise UserError(
                f'{pretrained} has made {meta["iter"]} of its {meta["max_iters"]} steps; '
                'finish it, or name a copy of that checkpoint, which its run would delete'
            )
        stored = self.checkpoint.trusted_config().get('model', {}) if self.checkpoint else {}
        self.architecture = ConfigDict(architecture or stored)
        if holds not in self.architecture:
            raise UserError(f'{pretrained or "architecture"} has no {holds}; name the other head')

    @property
    def classes(self) -> Sequence[str]:
        return self.checkpoint.meta.get('classes', ()) if self.checkpoint else ()

    def hold(self, head: nn.Module, layout: Prefixes) -> Pretrained:
        source = str(self.checkpoint.folder) if self.checkpoint else None
        return _Head(head.requires_grad_(False), source, [layout])

    def check_encoder(self, encoder: Encoder) -> None:
        if self.checkpoint is None:
            return
        then, now = self.checkpoint.meta['encoder'], encoder.describe()
        for key in ('type', 'width', 'layer', 'view', 'weights'):
            if then[key] != now[key]:
                raise UserError(
                    f'{self.checkpoint.folder} was trained on an encoder with {key} {then[key]} '
                    f'({then["source"]}), and this one has {now[key]} ({now["source"]}); '
                    'use that encoder, or train the head on this one'
                )


@HINTS.register_module()
class DistilledAffinity(Hint):
    """Efficient HoP's Affinity hint, which a frozen decoder predicts from the encoder's tokens.

    `AffinityDistiller` trains the decoder, so the teacher itself does not run.

    Args:
        visual_width: The width of the encoder's tokens. Injected.
        pretrained: The distillation stage's work folder or checkpoint. None gives random weights.
        architecture: For random weights, a dict with the config `decoder` and with `out_width`.
    """

    reads = ('frames', 'visual')

    def __init__(
        self, visual_width: int, pretrained: str | None, architecture: Mapping | None = None
    ) -> None:
        super().__init__()
        self.stage = TrainedStage(pretrained, architecture, holds='decoder')
        self.out_width = self.stage.architecture.get('out_width')
        if checkpoint := self.stage.checkpoint:
            visual_width = int(checkpoint.meta['encoder']['width'])  # check_encoder compares it
            with safe_open(checkpoint.weights_file, 'pt') as tensors:
                (self.out_width,) = tensors.get_slice('decoder.output.bias').get_shape()
        injected = {'visual_width': visual_width, 'out_width': self.out_width}
        cfg = self.stage.architecture.decoder
        decoder = build(MODELS, cfg, 'architecture.decoder', AffinityDecoder, **injected)
        self.head = self.stage.hold(decoder, {'decoder.': ''})

    def check_encoder(self, encoder: Encoder) -> None:
        self.stage.check_encoder(encoder)

    def check_training(self, encoder: Encoder) -> None:
        _require_frozen(encoder)

    def extract(self, context: Context) -> Features:
        return {'patches': self.head(context.visual.maps())}

    def forward(self, features: Features, context: Context) -> Tokens:
        return Tokens.patches(features['patches'], context.visual.grids or ())


@HINTS.register_module()
class HeadSemantic(QueryHint):
    """Efficient HoP's Semantic hint: the top queries of a frozen Mask2Former head on the encoder.

    Args:
        pretrained: The segmentation stage's work folder or checkpoint. None gives random weights.
        architecture: For random weights, the `decode_head` and any `neck`, as in the segmentation
            stage's config.
        top_k: How many of the most confident queries to keep for each frame.
        label_embedding: Whether to add a learnt embedding of each query's label to the query.
    """

    reads = ('frames', 'visual')

    def __init__(
        self,
        pretrained: str | None,
        architecture: Mapping | None = None,
        top_k: int = 16,
        label_embedding: bool = True,
    ) -> None:
        stage = TrainedStage(pretrained, architecture, holds='decode_head')
        head = NeckAndHead.of(stage)
        queries = QueryRecorder(head.model.decode_head)
        super().__init__(queries.count, queries.width, queries.labels, top_k, label_embedding)
        self.stage, self.queries, self.head = stage, queries, head

    def check_encoder(self, encoder: Encoder) -> None:
        self.stage.check_encoder(encoder)

    def check_training(self, encoder: Encoder) -> None:
        _require_frozen(encoder)

    def name_labels(self) -> Sequence[str]:
        return self.stage.classes

    def find_queries(self, context: Context) -> tuple[Tensor, Tensor]:
        return self.queries.record(self.head, frame_maps(context.visual, context))


class NeckAndHead(nn.Module):
    def __init__(self, architecture: Any) -> None:
        super().__init__()
        neck = architecture.get('neck')
        self.neck = build(MODELS, neck, 'architecture.neck') if neck else nn.Identity()
        self.decode_head = build(MODELS, architecture.decode_head, 'architecture.decode_head')

    @classmethod
    def of(cls, stage: TrainedStage) -> Pretrained:
        head = cls(stage.architecture)
        if stage.checkpoint is None and not next(head.parameters()).is_meta:
            head.decode_head.init_weights()
        return stage.hold(head, {'decode_head.': 'decode_head.', 'neck.': 'neck.'})

    def forward(self, maps: Tensor) -> Any:
        return self.decode_head(self.neck([maps]), blank_samples(maps))


@SOURCES.register_module()
class HeadSegmenter(Segmenter):
    """Findings from a segmentation head trained on a frozen encoder, such as Efficient HoP's.

    Args:
        pretrained: The segmentation stage's work folder or checkpoint. Without it, `hopmm train`
            first trains the config's `train_head`, and the model's checkpoints then hold the head.
        architecture: The `decode_head` and any `neck`, for a head without `pretrained`. Its weights
            are random until a checkpoint is loaded. `hopmm train` fills it in.
        encoder: The config of the encoder that the head was trained on, if the model has another.
            By default the head reads the model's visual tokens, so no second tower runs.
        **options: The arguments of `FindingSource`, which filter and rename the findings.
    """

    def __init__(
        self,
        pretrained: str | None = None,
        architecture: Mapping | None = None,
        encoder: Mapping | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.is_untrained = pretrained is None and architecture is None
        if not self.is_untrained:
            self.stage = TrainedStage(pretrained, architecture, holds='decode_head')
            self.head = NeckAndHead.of(self.stage)
        self.encoder: Encoder | None = None
        if encoder:
            self.encoder = build(MODELS, encoder, 'encoder', Encoder)
        self.reads = ('frames',) if encoder else ('frames', 'visual')
        self.feature_cache: FeatureCache | None = None
        self.requires_grad_(False)

    @property
    def has_frozen_half(self) -> bool:
        return not self.is_untrained

    def check_encoder(self, encoder: Encoder) -> None:
        if self.is_untrained:
            return
        self.stage.check_encoder(self.encoder or encoder)
        super().check_encoder(encoder)

    def check_training(self, encoder: Encoder) -> None:
        _require_frozen(self.encoder or encoder)

    def read_classes(self) -> Sequence[str]:
        count = self.head.model.decode_head.num_classes
        return self.stage.classes or [f'class {number}' for number in range(count)]

    def renderings(self, view: View) -> Sequence[Rendering]:
        return self.encoder.renderings(self.encoder.view) if self.encoder else ()

    def find(self, features: Features, context: Context) -> Sequence[Found]:
        if self.is_untrained:
            text = 'the HeadSegmenter has not been trained, so it describes nothing'
            warnings.warn(text, HopmmWarning, stacklevel=1)
            return [None] * len(context.frames)
        return super().find(features, context)

    def segment(self, context: Context) -> Tensor:
        if self.encoder is not None:
            context = replace(context, view=self.encoder.view)
            visual = run_source(self.encoder, context, self.encoder, self.feature_cache)
            context = context.adding(visual=visual)
        self.head.require_loaded()
        head, maps = self.head.model, frame_maps(context.visual, context)
        sizes = [{'img_shape': MASK_SIZE, 'batch_input_shape': MASK_SIZE}]
        scores = head.decode_head.predict(head.neck([maps]), sizes, None)[0]
        return as_probabilities(scores.float(), head.decode_head)


def _require_frozen(encoder: Encoder) -> None:
    """Refuses a tower whose features would drift from those that a head was trained on."""
    if any(weight.requires_grad for weight in encoder.parameters()):
        raise UserError(
            'its head works only on the features that it was trained on, and the tower trains; '
            'freeze the encoder and give it no `lora`, or use a hint that has its own teacher'
        )
    if any(part.source and part.overwritten for part in pretrained_parts(encoder).values()):
        raise UserError(
            'its head works only on the features that it was trained on, and the checkpoint has a '
            'trained tower; start from another, or use a hint that has its own teacher'
        )
