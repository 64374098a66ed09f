"""Encoders from the towers that also serve as Affinity hints."""

from collections.abc import Mapping, Sequence

from transformers.image_utils import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

from hopmm.models.encoders.base import Encoder
from hopmm.models.towers import DINOv2Tower, MMPretrainTower, Tower
from hopmm.registry import MODELS
from hopmm.structures import Context, Features, InView, Rendering, View
from hopmm.structures.tokens import flatten_maps


class TowerEncoder(Encoder):
    def __init__(self, tower: Tower, view: str) -> None:
        super().__init__()
        self.tower = tower
        self.view = View(view, tower.image_size, tower.patch_size)
        self.out_width = tower.width

    def renderings(self, view: View) -> Sequence[Rendering]:
        return [InView(view)]

    def extract(self, context: Context) -> Features:
        return {'patches': flatten_maps(self.tower.maps(context.images()))}


@MODELS.register_module()
class DINOv2Encoder(TowerEncoder):
    """DINOv2 as a frozen encoder, which gives the patch tokens of its last layer.

    Args:
        pretrained: A hub name or a local folder. None gives random weights, and needs
            `architecture`.
        architecture: A dict of the model's transformers config, or the name of a model that has
            that config. By default, the config of `pretrained`.
        image_size: The side of the input, in pixels. 336 gives 24 x 24 patches, as CLIP has.
        view: `pad` centres the frame on a square, and `stretch` fills the square.
    """

    def __init__(
        self,
        pretrained: str | None = 'facebook/dinov2-large',
        architecture: Mapping | str | None = None,
        image_size: int = 336,
        view: str = 'pad',
    ) -> None:
        super().__init__(DINOv2Tower(pretrained, architecture, image_size), view)


@MODELS.register_module()
class MMPretrainEncoder(TowerEncoder):
    """Any mmpretrain backbone as a frozen encoder, which gives its last feature map.

    Args:
        architecture: The backbone's config, such as `dict(type='ConvNeXt', arch='tiny')`.
        pretrained: The `.pth` file of the backbone, or of a model that contains it. None gives
            random weights.
        image_size: The side of the input, in pixels.
        mean: The channel means that the backbone was trained with, for RGB from 0 to 1.
        std: The standard deviations, on the same scale.
        view: `pad` centres the frame on a square, and `stretch` fills the square.
    """

    def __init__(
        self,
        architecture: Mapping,
        pretrained: str | None,
        image_size: int = 224,
        mean: Sequence[float] = IMAGENET_DEFAULT_MEAN,
        std: Sequence[float] = IMAGENET_DEFAULT_STD,
        view: str = 'pad',
    ) -> None:
        super().__init__(MMPretrainTower(architecture, pretrained, image_size, mean, std), view)
