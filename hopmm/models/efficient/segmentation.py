"""hopmm's two parts of an mmsegmentation model: the backbone and the neck."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torchvision.ops import roi_align

from hopmm.config.components import build
from hopmm.errors import UserError
from hopmm.models.encoders import Encoder
from hopmm.models.feature_cache import FeatureCache
from hopmm.models.token_source import run_source
from hopmm.registry import MODELS
from hopmm.structures import Clip, Context, Frame, Tokens
from hopmm.structures.tokens import to_device
from hopmm.utils.compat.openmmlab import import_toolbox


@MODELS.register_module()
class EncoderBackbone(nn.Module):
    """A frozen hopmm encoder as an mmsegmentation backbone, which preprocesses images as HoP does.

    The encoder normalises for itself, so the images must be raw RGB from 0 to 255.

    Args:
        encoder: The config of the `Encoder`.
    """

    def __init__(self, encoder: Mapping) -> None:
        super().__init__()
        self.encoder: Encoder = build(MODELS, encoder, 'model.backbone.encoder', Encoder)
        self.feature_cache: FeatureCache | None = None
        self.requires_grad_(False).train()

    def forward(self, images: Tensor) -> tuple[Tensor]:
        if not torch.equal(images, images.round().clamp(0, 255)):
            raise UserError(
                'model.data_preprocessor: leave out mean and std; the encoder normalises'
            )
        frames = list(map(Frame, images.byte().permute(0, 2, 3, 1).contiguous().cpu().numpy()))
        clips = [Clip([frame], 0, 'an image') for frame in frames]
        context = Context(self.encoder.view, images.device, {'frames': frames, 'clips': clips})
        visual = run_source(self.encoder, context, self.encoder, self.feature_cache)
        if visual.values.requires_grad:
            raise UserError('model.backbone.encoder must be frozen, and have no `lora`')
        return (frame_maps(visual, context),)

    def train(self, mode: bool = True) -> 'EncoderBackbone':
        return super().train(False)


def frame_maps(visual: Tokens, context: Context) -> Tensor:
    """Returns the neck's input: the visual tokens as `(F, D, H, W)` maps, without padding.

    The segmentation stage and `HoP` both use it. All frames must have the same size. If their edges
    fall on patch boundaries, removing the view's padding is a plain crop.
    """
    maps = visual.maps().float()
    left, top, right, bottom = box = context.view.content(context.frames[0])
    size = max(round(bottom - top), 2), max(round(right - left), 2)  # the neck halves it
    if size == maps.shape[2:]:
        return maps
    boxes = to_device(torch.tensor([box], dtype=maps.dtype), maps.device)
    return roi_align(maps, [boxes] * len(maps), size, 1, 1, aligned=True)


@MODELS.register_module()
class ViTDetPyramid(nn.Module):
    """ViTDet's simple feature pyramid: from one map, maps at 4, 2, 1 and 0.5 times its resolution.

    Args:
        in_channels: The width of the encoder's tokens.
        out_channels: The number of channels in each output map.
        narrow_to: Projects the input to this many channels first, which saves most of the cost.
            ViTDet does not do this.
    """

    def __init__(
        self, in_channels: int, out_channels: int = 256, narrow_to: int | None = None
    ) -> None:
        super().__init__()
        norm = import_toolbox('mmpretrain').utils.LayerNorm2d
        self.narrow = nn.Conv2d(in_channels, narrow_to, 1) if narrow_to else nn.Identity()
        width = narrow_to or in_channels

        def halve(channels: int) -> nn.Module:
            return nn.ConvTranspose2d(channels, channels // 2, 2, stride=2)

        resamplers: list[tuple[list[nn.Module], int]] = [
            ([halve(width), norm(width // 2), nn.GELU(), halve(width // 2)], width // 4),
            ([halve(width)], width // 2),
            ([], width),
            ([nn.MaxPool2d(2)], width),
        ]
        self.levels = nn.ModuleList(
            nn.Sequential(
                *layers,
                nn.Conv2d(channels, out_channels, 1, bias=False),
                norm(out_channels),
                nn.Conv2d(out_channels, out_channels, 3, padding=1, bias=False),
                norm(out_channels),
            )
            for layers, channels in resamplers
        )
        self.in_channels = in_channels

    def forward(self, maps: Sequence[Tensor]) -> tuple[Tensor, ...]:
        if maps[-1].shape[1] != self.in_channels:
            raise UserError(f"model.neck.in_channels must be the encoder's {maps[-1].shape[1]}")
        narrowed = self.narrow(maps[-1])
        return tuple(level(narrowed) for level in self.levels)
