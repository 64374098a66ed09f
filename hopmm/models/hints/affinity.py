from collections.abc import Mapping

from torch.nn.functional import interpolate
from torchvision.transforms.functional import normalize
from transformers import Dinov2Config, Dinov2Model
from transformers.image_utils import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

from hopmm.errors import UserError, require_positive_int
from hopmm.models.checkpoints.hub import read_architecture
from hopmm.models.checkpoints.pretrained import Backbone
from hopmm.models.hints.base import Hint
from hopmm.registry import HINTS
from hopmm.structures import Context, Features, Tokens


@HINTS.register_module()
class DINOv2Affinity(Hint):
    """DINOv2's patch tokens, which tell what belongs together, resampled to the encoder's grid.

    Args:
        image_size: The side at which DINOv2 sees the encoder's view.
    """

    def __init__(
        self,
        pretrained: str | None = 'facebook/dinov2-large',
        architecture: Mapping | None = None,
        image_size: int = 518,
    ) -> None:
        super().__init__()
        config = Dinov2Config(**read_architecture(pretrained, architecture, families=('dinov2',)))
        require_positive_int('image_size', image_size)
        if image_size % config.patch_size:  # the remainder would be cropped, shifting the grid
            raise UserError(f'image_size {image_size} is no multiple of {config.patch_size}')
        self.teacher = Backbone(Dinov2Model, config, pretrained)
        self.image_size = image_size
        self.side = image_size // config.patch_size
        self.out_width = config.hidden_size

    def extract(self, context: Context) -> Features:
        images = context.images(self.image_size)
        pixels = normalize(images, IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD)
        patches = self.teacher(pixel_values=pixels).last_hidden_state[:, 1:]  # without CLS
        maps = patches.transpose(1, 2).unflatten(2, (self.side, self.side))
        grid = context.view.grid(context.frames[0])
        maps = interpolate(maps.float(), grid, mode='bilinear', antialias=True)
        return {'patches': maps.flatten(2).transpose(1, 2).to(patches.dtype)}

    def forward(self, features: Features, context: Context) -> Tokens:
        grids = [context.view.grid(frame) for frame in context.frames]
        return Tokens.dense(features['patches'], grids)
