"""Frozen models from images to feature maps, which serve as encoders or as Affinity hints."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from transformers import Dinov2Config, Dinov2Model
from transformers.image_utils import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

from hopmm.config.components import arguments_of, resolve
from hopmm.errors import UserError, require_positive_int
from hopmm.models.pretrained.hub import read_architecture
from hopmm.models.pretrained.modules import Backbone
from hopmm.models.pretrained.openmmlab import ToolboxModel
from hopmm.registry import MODELS
from hopmm.structures.view import standardize

_WITHOUT_POOLING = {'out_type': 'featmap', 'gap_before_final_norm': False}
_BESIDE_A_BACKBONE = ('neck.', 'head.', 'data_preprocessor.', 'target_generator.')


class DINOv2Tower(Backbone):
    def __init__(
        self, pretrained: str | None, architecture: Mapping | str | None, image_size: int
    ) -> None:
        config = Dinov2Config(**read_architecture(pretrained, architecture, families=('dinov2',)))
        require_positive_int('image_size', image_size)
        _check_multiple(image_size, config.patch_size)
        super().__init__(Dinov2Model, config, pretrained)
        self.image_size, self.patch_size = image_size, config.patch_size
        self.width = config.hidden_size

    def maps(self, images: Tensor) -> Tensor:
        """Maps `(F, 3, height, width)` RGB images from 0 to 1 to `(F, D, H, W)` features."""
        pixels = standardize(images, IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD)
        patches = self(pixel_values=pixels).last_hidden_state[:, 1:]  # without CLS
        return patches.transpose(1, 2).unflatten(2, (images.shape[2] // self.patch_size, -1))


class MMPretrainTower(ToolboxModel):
    """A frozen mmpretrain backbone, of whose outputs the last is used.

    Args:
        architecture: The backbone's config, such as `dict(type='ConvNeXt', arch='tiny')`.
        pretrained: The `.pth` file of the backbone, or of a model that contains it. None gives
            random weights.
        image_size: The side of the input, in pixels.
        mean: The channel means that the backbone was trained with, for RGB from 0 to 1.
        std: The standard deviations, on the same scale.
    """

    def __init__(
        self,
        architecture: Mapping,
        pretrained: str | None,
        image_size: int,
        mean: Sequence[float],
        std: Sequence[float],
    ) -> None:
        require_positive_int('image_size', image_size)
        if max(*mean, *std) > 1:
            raise UserError('mean and std are for pixels between 0 and 1; divide them by 255')
        cfg = dict(architecture) if isinstance(architecture, Mapping) else {}
        cfg['type'] = f'mmpretrain.{str(cfg.get("type")).removeprefix("mmpretrain.")}'
        taken = arguments_of(resolve(MODELS, cfg, 'architecture')) or ()
        cfg.update({key: value for key, value in _WITHOUT_POOLING.items() if key in taken})
        super().__init__(cfg, pretrained, ({'backbone.': ''}, {'': ''}), _BESIDE_A_BACKBONE)
        self.image_size, self.mean, self.std = image_size, list(mean), list(std)
        with torch.no_grad():  # a trial run, as backbones have no common attribute for these sizes
            shape = self.model(torch.zeros(1, 3, image_size, image_size))[-1].shape
        if len(shape) != 4:
            raise UserError(f'{cfg["type"]} gives {list(shape)}, and not a map of features')
        self.width, self.patch_size = shape[1], round(image_size / shape[2])
        _check_multiple(image_size, shape[2] * self.patch_size)

    def maps(self, images: Tensor) -> Tensor:
        pixels = standardize(images, self.mean, self.std)
        return self(pixels.to(next(self.model.parameters()).dtype))[-1]


ImageTower = DINOv2Tower | MMPretrainTower


def _check_multiple(image_size: int, step: int) -> None:
    if image_size % step:  # the remainder would be cropped or padded, shifting the grid
        raise UserError(f'image_size {image_size} is no multiple of {step}')
