"""The hints of Efficient HoP. They read the encoder's tokens, and so run no backbone."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mmengine.config import ConfigDict
from safetensors import safe_open
from torch import Tensor, nn

from hopmm.config.components import build
from hopmm.errors import UserError
from hopmm.models.checkpoints.folder import LAST_CHECKPOINT, Checkpoint
from hopmm.models.efficient.decoder import AffinityDecoder
from hopmm.models.efficient.segmentation import frame_maps
from hopmm.models.encoders import Encoder
from hopmm.models.hints import Hint
from hopmm.models.hints.openmmlab import QueryRecorder, blank_samples
from hopmm.models.hints.queries import QueryHint
from hopmm.models.pretrained.modules import Pretrained, pretrained_parts
from hopmm.models.pretrained.weights import Layout
from hopmm.registry import HINTS, MODELS
from hopmm.structures import Context, Features, Tokens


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


class Stage:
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

    def hold(self, head: nn.Module, layout: Layout) -> Pretrained:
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


def require_frozen(encoder: Encoder) -> None:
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
        self.stage = Stage(pretrained, architecture, holds='decoder')
        self.out_width = self.stage.architecture.get('out_width')
        if checkpoint := self.stage.checkpoint:
            visual_width = int(checkpoint.meta['encoder']['width'])  # check_encoder compares it
            with safe_open(checkpoint.weights_file, 'pt') as tensors:
                (self.out_width,) = tensors.get_slice('decoder.output.bias').get_shape()
        injected = {'visual_width': visual_width, 'out_width': self.out_width}
        decoder = build(
            MODELS,
            self.stage.architecture.decoder,
            'architecture.decoder',
            AffinityDecoder,
            **injected,
        )
        self.head = self.stage.hold(decoder, {'decoder.': ''})

    def check_encoder(self, encoder: Encoder) -> None:
        self.stage.check_encoder(encoder)

    def check_training(self, encoder: Encoder) -> None:
        require_frozen(encoder)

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
        stage = Stage(pretrained, architecture, holds='decode_head')
        head = NeckAndHead.of(stage)
        queries = QueryRecorder(head.model.decode_head)
        super().__init__(queries.count, queries.width, queries.labels, top_k, label_embedding)
        self.stage, self.queries, self.head = stage, queries, head

    def check_encoder(self, encoder: Encoder) -> None:
        self.stage.check_encoder(encoder)

    def check_training(self, encoder: Encoder) -> None:
        require_frozen(encoder)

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
    def of(cls, stage: Stage) -> Pretrained:
        head = cls(stage.architecture)
        if stage.checkpoint is None and not next(head.parameters()).is_meta:
            head.decode_head.init_weights()
        return stage.hold(head, {'decode_head.': 'decode_head.', 'neck.': 'neck.'})

    def forward(self, maps: Tensor) -> Any:
        return self.decode_head(self.neck([maps]), blank_samples(maps))
