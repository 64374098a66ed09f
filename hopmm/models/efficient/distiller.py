from collections.abc import Mapping, Sequence
from typing import Any

import torch
from mmengine.model import BaseModel
from torch import Tensor
from torch.nn.functional import cosine_similarity, normalize

from hopmm.config.components import build
from hopmm.errors import UserError
from hopmm.media import VideoSampling
from hopmm.models.efficient.decoder import AffinityDecoder
from hopmm.models.encoders import Encoder
from hopmm.models.hints import Hint
from hopmm.models.hop import HoPDataPreprocessor, keep_frozen_in_eval
from hopmm.models.pretrained.modules import load_pretrained
from hopmm.models.token_source import FeatureCache, run_source
from hopmm.registry import HINTS, MODELS
from hopmm.structures import Context, Frame, Sample
from hopmm.utils.compat.openmmlab import import_toolbox


@MODELS.register_module()
class AffinityDistiller(BaseModel):
    """Distils an Affinity hint into a decoder on the frozen encoder, with a cosine loss.

    `DistilledAffinity` then uses the decoder as a hint.

    Args:
        encoder: The config of the frozen `Encoder`.
        teacher: The config of the hint to distil, such as `DINOv2Affinity`.
        decoder: The config of an `AffinityDecoder`.
        video: How frames are sampled from a video, as for `HoP`.
    """

    def __init__(
        self, encoder: Mapping, teacher: Mapping, decoder: Mapping, video: Mapping | None = None
    ) -> None:
        super().__init__(HoPDataPreprocessor())
        self.video = VideoSampling.from_config(video)
        self.encoder: Encoder = build(MODELS, encoder, 'model.encoder', Encoder)
        injected = {'visual_width': self.encoder.out_width}
        self.teacher: Hint = build(HINTS, teacher, 'model.teacher', Hint, **injected)
        if any(parameter.requires_grad for parameter in self.parameters()):
            raise UserError('model.encoder and model.teacher must have no trainable part')
        injected['out_width'] = self.teacher.out_width
        self.decoder = build(MODELS, decoder, 'model.decoder', AffinityDecoder, **injected)
        self.loss = import_toolbox('mmpretrain').CosineSimilarityLoss(shift_factor=1.0)
        self.feature_cache: FeatureCache | None = None
        self.train()

    def forward(self, samples: Sequence[Sample], mode: str = 'tensor') -> Any:
        """Runs the student and the teacher on each frame.

        Args:
            samples: The batch. Only its frames are used.
            mode: `tensor`, `loss` or `predict`. It selects one of the results below.

        Returns:
            tensor (list[tuple[Tensor, Tensor]]): The student's and the teacher's tokens for each
                frame, both `(patches, D)`.
            loss (dict[str, Tensor]): The cosine loss, as `loss`.
            predict (list[dict]): For each sample, `frames` lists each frame's `cosine` and
                `map_correlation` between the student and the teacher.
        """
        if mode == 'predict':
            return [{'frames': list(map(self._agreement, sample.frames))} for sample in samples]
        pairs = [self._run_both(frame) for sample in samples for frame in sample.frames]
        if mode == 'loss':
            return {'loss': self.loss(*map(torch.cat, zip(*pairs, strict=True)))}
        return pairs

    def init_weights(self) -> None:
        load_pretrained(self)

    def train(self, mode: bool = True) -> 'AffinityDistiller':
        super().train(mode)
        keep_frozen_in_eval(self)
        return self

    def _run_both(self, frame: Frame) -> tuple[Tensor, Tensor]:
        """Returns the student's and the teacher's tokens for one frame, as grids may differ."""
        context = Context(self.encoder.view, self.decoder.output.weight.device, {'frames': [frame]})
        visual = run_source(self.encoder, context, self.encoder, self.feature_cache)
        wanted = run_source(self.teacher, context, self.encoder, self.feature_cache)
        if wanted.grids != visual.grids:
            raise UserError("model.teacher must give one token for each of the encoder's patches")
        return self.decoder(visual.maps())[0].float(), wanted.values[0].float()

    def _agreement(self, frame: Frame) -> dict[str, float]:
        """Compares the student with the teacher on the patches whose centres are not in padding."""
        left, top, right, bottom = self.encoder.view.content(frame)
        rows, columns = (torch.arange(count) + 0.5 for count in self.encoder.view.grid(frame))
        inside = (
            ((rows >= top) & (rows <= bottom))[:, None] & (columns >= left) & (columns <= right)
        )
        student, teacher = (
            normalize(tokens[inside.flatten()].cpu(), dim=-1) for tokens in self._run_both(frame)
        )
        with torch.autocast('cpu', enabled=False):
            maps = [tokens @ tokens.T for tokens in (student, teacher)]
        centred = [each - each.mean(dim=1, keepdim=True) for each in maps]
        return {
            'cosine': (student * teacher).sum(-1).mean().item(),
            'map_correlation': cosine_similarity(centred[0], centred[1]).mean().item(),
        }
