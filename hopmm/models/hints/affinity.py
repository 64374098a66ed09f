"""Affinity hints: a self-supervised model's patch tokens, which show what belongs together."""

from collections.abc import Mapping, Sequence

from torch import Tensor, nn
from torch.nn.functional import interpolate, normalize
from transformers.image_utils import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

from hopmm.errors import require_positive_int
from hopmm.models.hints.base import Hint
from hopmm.models.towers import DINOv2Tower, ImageTower, MMPretrainTower
from hopmm.registry import HINTS
from hopmm.structures import Context, Features, Frame, Rendering, Tokens, View
from hopmm.structures.tokens import flatten_maps
from hopmm.structures.view import InTeacherView

# LLaVA's grid. It is fixed, so that one linear layer fits any frame and encoder.
_SIMILARITY_GRID = (24, 24)


class GridAffinity(Hint):
    """A frozen tower's patch tokens for the encoder's view, resampled to the encoder's grid.

    Args:
        teacher: The frozen tower.
        similarity: Whether to replace each token with its cosine similarities to a 24 x 24 grid
            over the frame, passed through a linear layer.
        pool_to: Resamples the tokens to a square grid of this side, instead of the encoder's grid.
        visual_width: The width of the encoder's tokens, which is also the output width with
            `similarity`. Injected.
    """

    def __init__(
        self, teacher: ImageTower, similarity: bool, pool_to: int | None, visual_width: int | None
    ) -> None:
        super().__init__()
        if pool_to is not None:
            require_positive_int('pool_to', pool_to)
        self.teacher = teacher
        self.image_size = teacher.image_size
        self.pool_to = pool_to
        self.out_width = (visual_width or teacher.width) if similarity else teacher.width
        cells = _SIMILARITY_GRID[0] * _SIMILARITY_GRID[1]
        self.embed = nn.Linear(cells, self.out_width) if similarity else None

    def renderings(self, view: View) -> Sequence[Rendering]:
        return [self._rendering(view)]

    def extract(self, context: Context) -> Features:
        view, frame = context.view, context.frames[0]
        maps = self.teacher.maps(context.images(rendering=self._rendering(view)))
        patches = _resample(maps, self._grid(view, frame))
        if self.embed is not None:
            anchors = _resample(maps, _SIMILARITY_GRID)
            patches = normalize(patches, dim=-1) @ normalize(anchors, dim=-1).transpose(1, 2)
        return {'patches': patches}

    def forward(self, features: Features, context: Context) -> Tokens:
        patches = features['patches']
        if self.embed is not None:
            patches = self.embed(patches.to(self.embed.weight.dtype))
        return Tokens.patches(patches, [self._grid(context.view, f) for f in context.frames])

    def _rendering(self, view: View) -> Rendering:
        return InTeacherView(view, self.image_size, self.teacher.patch_size)

    def _grid(self, view: View, frame: Frame) -> tuple[int, int]:
        return (self.pool_to, self.pool_to) if self.pool_to else view.grid(frame)


@HINTS.register_module()
class DINOv2Affinity(GridAffinity):
    """The Affinity hint from DINOv2: its patch tokens, resampled to the encoder's grid.

    Args:
        pretrained: A hub name or a local folder. None gives random weights, and needs
            `architecture`.
        architecture: A dict of the model's transformers config, or the name of a model that has
            that config. By default, the config of `pretrained`.
        image_size: The side, in pixels, at which DINOv2 sees the encoder's view. It must be a
            multiple of the patch size.
        similarity: Whether to replace each token with its cosine similarities to a 24 x 24 grid
            over the frame, passed through a linear layer.
        pool_to: Resamples the tokens to a square grid of this side, instead of the encoder's grid.
        visual_width: The width of the encoder's tokens, which is also the output width with
            `similarity`. Injected.
    """

    def __init__(
        self,
        pretrained: str | None = 'facebook/dinov2-large',
        architecture: Mapping | str | None = None,
        image_size: int = 518,
        similarity: bool = False,
        pool_to: int | None = None,
        visual_width: int | None = None,
    ) -> None:
        teacher = DINOv2Tower(pretrained, architecture, image_size)
        super().__init__(teacher, similarity, pool_to, visual_width)


@HINTS.register_module()
class MMPretrainAffinity(GridAffinity):
    """The Affinity hint from the last feature map of any mmpretrain backbone.

    Args:
        architecture: The backbone's config, such as `dict(type='ConvNeXt', arch='tiny')`.
        pretrained: The `.pth` file of the backbone, or of a model that contains it. None gives
            random weights.
        image_size: The side, in pixels, at which the backbone sees the encoder's view.
        mean: The channel means that the backbone was trained with, for RGB from 0 to 1.
        std: The standard deviations, on the same scale.
        similarity: Whether to replace each token with its cosine similarities to a 24 x 24 grid
            over the frame, passed through a linear layer.
        pool_to: Resamples the tokens to a square grid of this side, instead of the encoder's grid.
        visual_width: The width of the encoder's tokens, which is also the output width with
            `similarity`. Injected.
    """

    def __init__(
        self,
        architecture: Mapping,
        pretrained: str | None,
        image_size: int = 224,
        mean: Sequence[float] = IMAGENET_DEFAULT_MEAN,
        std: Sequence[float] = IMAGENET_DEFAULT_STD,
        similarity: bool = False,
        pool_to: int | None = None,
        visual_width: int | None = None,
    ) -> None:
        teacher = MMPretrainTower(architecture, pretrained, image_size, mean, std)
        super().__init__(teacher, similarity, pool_to, visual_width)


def _resample(maps: Tensor, grid: tuple[int, int]) -> Tensor:
    resampled = interpolate(maps.float(), grid, mode='bilinear', antialias=True)
    return flatten_maps(resampled).to(maps.dtype)
