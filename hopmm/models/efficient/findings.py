import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from hopmm.config.components import build
from hopmm.errors import HopmmWarning
from hopmm.models.efficient.hints import NeckAndHead, Stage, require_frozen
from hopmm.models.efficient.segmentation import frame_maps
from hopmm.models.encoders import Encoder
from hopmm.models.sources.base import Segmenter, as_probabilities
from hopmm.models.token_source import FeatureCache, run_source
from hopmm.readers.findings.finding import Found
from hopmm.readers.findings.masks import MASK_SIZE
from hopmm.registry import MODELS, SOURCES
from hopmm.structures import Context, Features, Rendering, View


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
            self.stage = Stage(pretrained, architecture, holds='decode_head')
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
        require_frozen(self.encoder or encoder)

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
