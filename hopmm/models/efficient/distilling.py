"""Efficient HoP's first stage: a decoder learns to predict the Affinity hint."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from mmengine.model import BaseModel
from torch import Tensor, nn
from torch.nn.functional import cosine_similarity, normalize

from hopmm.config.components import build
from hopmm.errors import UserError
from hopmm.media import VideoSampling
from hopmm.models.encoders import Encoder
from hopmm.models.feature_cache import FeatureCache
from hopmm.models.hints.base import Hint
from hopmm.models.hop import HoPDataPreprocessor
from hopmm.models.pretrained.modules import keep_frozen_in_eval, load_pretrained
from hopmm.models.token_source import run_source
from hopmm.registry import HINTS, MODELS
from hopmm.structures import Context, Frame, Sample
from hopmm.structures.tokens import flatten_maps
from hopmm.utils.compat.openmmlab import import_toolbox


@MODELS.register_module()
class AffinityDecoder(nn.Module):
    """A small ViT that predicts a teacher's patch tokens from the encoder's.

    The default sizes are the paper's. Two additions help a short run. Each patch is normalised
    first, since a few of SigLIP's have eight times the norm of the rest. And a depthwise
    convolution before each layer mixes neighbouring patches, which attention would be slow to
    learn.

    Args:
        visual_width: The width of the encoder's tokens. Injected.
        out_width: The width of the teacher's tokens. Injected.
        width: The hidden width.
        num_layers: The number of transformer layers. 0 gives one linear map, as a baseline.
        num_heads: The number of attention heads. It must divide `width`.
    """

    def __init__(
        self,
        visual_width: int,
        out_width: int,
        width: int = 512,
        num_layers: int = 4,
        num_heads: int = 8,
    ) -> None:
        super().__init__()
        if width % num_heads:
            raise UserError(f'width {width} is no multiple of num_heads {num_heads}')
        toolbox = import_toolbox('mmpretrain')
        layer = toolbox.backbones.vision_transformer.TransformerEncoderLayer
        self.out_width = out_width
        self.embed = (
            nn.Sequential(nn.LayerNorm(visual_width), nn.Linear(visual_width, width))
            if num_layers
            else nn.Identity()
        )
        self.neighbours = nn.ModuleList(
            nn.Conv2d(width, width, 5, padding=2, groups=width) for _ in range(num_layers)
        )
        self.layers = nn.ModuleList(layer(width, num_heads, 4 * width) for _ in range(num_layers))
        self.norm = nn.LayerNorm(width) if num_layers else nn.Identity()
        self.output = nn.Linear(width if num_layers else visual_width, out_width)

    def forward(self, maps: Tensor) -> Tensor:
        """Maps the encoder's `(F, visual_width, H, W)` maps to `(F, H * W, out_width)` tokens."""
        tokens = self.embed(flatten_maps(maps).to(self.output.weight.dtype))
        for neighbours, layer in zip(self.neighbours, self.layers, strict=True):
            around = neighbours(tokens.transpose(1, 2).unflatten(2, maps.shape[2:]))
            tokens = layer(tokens + flatten_maps(around))
        return self.output(self.norm(tokens))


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
