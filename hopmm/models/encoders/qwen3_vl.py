from collections.abc import Mapping, Sequence

import torch
import transformers
from torch import Tensor

from hopmm.errors import UserError, require_positive_int
from hopmm.models.encoders.base import Encoder
from hopmm.models.pretrained.hub import QWEN3_VL, read_architecture
from hopmm.models.pretrained.modules import Backbone
from hopmm.models.pretrained.weights import VLM_PARTS
from hopmm.registry import MODELS
from hopmm.structures import Context, Features, InView, NativeView, Rendering, View
from hopmm.structures.transfer import to_device

_LAYOUTS = ({'model.visual.': ''},)
_MERGERS = ('merger.', 'deepstack_merger_list.')  # these weights belong to the adapter


@MODELS.register_module()
class Qwen3VLEncoder(Encoder):
    """Qwen3-VL's frozen vision tower, which runs at each frame's own resolution.

    It returns the DeepStack features as `Tokens.side`. The LLM gets one token for each 32 x 32
    pixels.

    Args:
        pretrained: A hub name or a local folder. None gives random weights, and needs
            `architecture`.
        architecture: A dict of the model's transformers config, or the name of a model that has
            that config. By default, the config of `pretrained`.
        min_pixels: A frame with fewer pixels is scaled up.
        max_pixels: A frame with more pixels is scaled down.
    """

    def __init__(
        self,
        pretrained: str | None = QWEN3_VL,
        architecture: Mapping | str | None = None,
        min_pixels: int = 64 * 32 * 32,
        max_pixels: int = 512 * 32 * 32,
    ) -> None:
        from hopmm.utils.compat.transformers_qwen3_vl import Qwen3VLTower

        super().__init__()
        require_positive_int('min_pixels', min_pixels)
        require_positive_int('max_pixels', max_pixels)
        if min_pixels > max_pixels:
            raise UserError(f'min_pixels {min_pixels} is above max_pixels {max_pixels}')
        settings = read_architecture(pretrained, architecture, 'vision_config', ('qwen3_vl',))
        config = transformers.Qwen3VLVisionConfig(**settings)
        self.tower = Backbone(
            Qwen3VLTower, config, pretrained, _LAYOUTS, _MERGERS, others=VLM_PARTS
        )
        self.merge_size, self.frames_a_patch = config.spatial_merge_size, config.temporal_patch_size
        step = config.patch_size * self.merge_size
        self.view = NativeView('stretch', step, config.patch_size, min_pixels, max_pixels)
        self.out_width = config.hidden_size
        self.side_layers = len(config.deepstack_visual_indexes)

    def renderings(self, view: View) -> Sequence[Rendering]:
        return [InView(view)]

    def extract(self, context: Context) -> Features:
        images, grid = context.images() * 2 - 1, self.view.grid(context.frames[0])
        grids = to_device([[1, *grid]] * len(images), context.device)
        output = self.tower(self._cut_patches(images).to(self.tower.model.dtype), grids)
        features = {'patches': self._row_by_row(output.last_hidden_state, grid)}
        if self.side_layers:
            deepstack = [self._row_by_row(layer, grid) for layer in output.deepstack_features]
            features['side'] = torch.stack(deepstack, dim=2)
        return features

    def _cut_patches(self, images: Tensor) -> Tensor:
        """Orders patches by merge square, and repeats each in time, as the tower expects."""
        within = (self.merge_size, self.view.patch_size)
        cut = images.unflatten(3, (-1, *within)).unflatten(2, (-1, *within))
        # (frames, square's row, square's column, row in it, column in it, colour, y, x)
        patches = cut.permute(0, 2, 5, 3, 6, 1, 4, 7).flatten(0, 4)
        return patches[:, :, None].expand(-1, -1, self.frames_a_patch, -1, -1).flatten(1)

    def _row_by_row(self, tokens: Tensor, grid: tuple[int, int]) -> Tensor:
        size = self.merge_size
        squares = tokens.unflatten(0, (-1, grid[0] // size, grid[1] // size, size, size))
        return squares.transpose(2, 3).flatten(1, 4)
