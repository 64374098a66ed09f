"""Affinity hints: a self-supervised model's patch tokens, which tell what belongs together."""

from collections.abc import Mapping, Sequence

from torch import Tensor, nn
from torch.nn.functional import interpolate, normalize
from transformers.image_utils import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

from hopmm.errors import require_positive_int
from hopmm.models.hints.base import Hint
from hopmm.models.towers import DINOv2Tower, MMPretrainTower, Tower
from hopmm.registry import HINTS
from hopmm.structures import Context, Features, Frame, Rendering, Tokens, View
from hopmm.structures.renderings import InTeacherView
from hopmm.structures.tokens import flatten_maps

_SIMILARITY_GRID = (24, 24)  # LLaVA's. It is fixed so that one layer serves any frame and encoder.


class GridAffinity(Hint):
    """A tower's patch tokens for the encoder's view, resampled to the encoder's grid.

    Args:
        similarity: In place of a token, gives its cosine with each of 24 x 24 places in the frame,
            through a linear layer.
        pool_to: The side of a square grid to use in place of the encoder's.
    """

    def __init__(
        self, teacher: Tower, similarity: bool, pool_to: int | None, visual_width: int | None
    ) -> None:
        super().__init__()
        if pool_to is not None:
            require_positive_int('pool_to', pool_to)
        self.teacher = teacher
        self.image_size = teacher.image_size
        self.pool_to = pool_to
        self.out_width = (visual_width or teacher.width) if similarity else teacher.width
        places = _SIMILARITY_GRID[0] * _SIMILARITY_GRID[1]
        self.embed = nn.Linear(places, self.out_width) if similarity else None

    def renderings(self, view: View) -> Sequence[Rendering]:
        return [self._rendering(view)]

    def extract(self, context: Context) -> Features:
        view, frame = context.view, context.frames[0]
        maps = self.teacher.maps(context.images(rendering=self._rendering(view)))
        patches = _resample(maps, self._grid(view, frame))
        if self.embed is not None:
            places = _resample(maps, _SIMILARITY_GRID)
            patches = normalize(patches, dim=-1) @ normalize(places, dim=-1).transpose(1, 2)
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
    """From DINOv2.

    Args:
        image_size: The side at which DINOv2 sees the encoder's view.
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
        self.side = image_size // teacher.patch_size


@HINTS.register_module()
class MMPretrainAffinity(GridAffinity):
    """From any backbone of mmpretrain. See `MMPretrainTower`."""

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
