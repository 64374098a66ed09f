"""Opens the models that were stored with Qwen3-VL as three parts. New ones use `model.base`.

They cannot be rewritten as a `base` and stay whole. A base rescales the patches before the fusion,
puts hints in words elsewhere in the prompt, takes no reducer, and needs a processor that these
models' exports lack. Its other tensor order would also void their optimizer state and their
saved answers.
"""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from hopmm.errors import UserError, require_positive_int
from hopmm.models.adapters import Adapter
from hopmm.models.encoders import Encoder
from hopmm.models.llms.causal_lm import HFCausalLM
from hopmm.models.pretrained.hub import QWEN3_VL, read_architecture, read_config
from hopmm.models.pretrained.modules import Backbone, Pretrained
from hopmm.models.pretrained.weights import VLM_PARTS
from hopmm.registry import ADAPTERS, LLMS, MODELS
from hopmm.structures import Context, Features, InView, NativeView, Rendering, Tokens, View
from hopmm.structures.tokens import on_host, select_masked, to_device

_TOWER_LAYOUTS = ({'model.visual.': ''},)
_MERGERS = ('merger.', 'deepstack_merger_list.')  # these weights belong to the adapter
_MERGER_LAYOUTS = (
    {'model.visual.merger.': 'main.', 'model.visual.deepstack_merger_list.': 'side.'},
)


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
            Qwen3VLTower, config, pretrained, _TOWER_LAYOUTS, _MERGERS, others=VLM_PARTS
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


@ADAPTERS.register_module()
class PatchMergerAdapter(Adapter):
    """Qwen3-VL's patch mergers, which turn each square of patches into one token.

    Each layer of DeepStack features has a merger of its own.

    Args:
        visual_width: The width of the encoder's tokens. Injected.
        text_width: The width of the LLM's embeddings. Injected.
        side_layers: How many layers of DeepStack features the encoder gives. Injected.
        off_grid_tokens: Whether the fusion appends tokens after the patches. These get a new linear
            projection of their own. Injected.
        pretrained: The hub name or folder of a Qwen3-VL checkpoint. None gives random weights.
        merge_size: The side of a square, in patches.
        allow_mismatch: Whether to accept an encoder or an LLM that the pretrained weights were not
            trained with.
    """

    def __init__(
        self,
        visual_width: int,
        text_width: int,
        side_layers: int = 0,
        off_grid_tokens: bool = False,
        pretrained: str | None = QWEN3_VL,
        merge_size: int = 2,
        allow_mismatch: bool = False,
    ) -> None:
        super().__init__()
        require_positive_int('merge_size', merge_size)
        square_width = visual_width * merge_size**2

        def merger(norm_width: int) -> nn.Module:
            layers: OrderedDict[str, nn.Module] = OrderedDict(
                split=nn.Unflatten(1, (-1, norm_width)),
                norm=nn.LayerNorm(norm_width, eps=1e-6),
                join=nn.Flatten(),
                linear_fc1=nn.Linear(square_width, square_width),
                activation=nn.GELU(),
                linear_fc2=nn.Linear(square_width, text_width),
            )
            return nn.Sequential(layers)

        # The main merger normalises each patch, and the DeepStack mergers the whole square.
        deepstack = nn.ModuleList(merger(square_width) for _ in range(side_layers))
        mergers = nn.ModuleDict({'main': merger(visual_width), 'side': deepstack})
        self.mergers = Pretrained(mergers, pretrained, _MERGER_LAYOUTS, others=VLM_PARTS)
        self.off_grid = nn.Linear(visual_width, text_width) if off_grid_tokens else None
        self.merge_size = merge_size
        self.allow_mismatch = allow_mismatch

    def forward(self, visual: Tokens) -> Tokens:
        self.mergers.require_loaded()
        size, mergers = self.merge_size, self.mergers.model
        if not visual.grids or any(length % size for grid in visual.grids for length in grid):
            raise UserError(f'model.adapter needs grids that {size} divides, not {visual.grids}')
        grids = [(height // size, width // size) for height, width in visual.grids]
        squares = _Squares(grids, size, visual.values.device)
        deepstack = None
        if visual.side is not None:
            layers = zip(mergers['side'], visual.side.unbind(2), strict=True)
            deepstack = torch.stack([squares.merge(*layer) for layer in layers], dim=2)
        patches = Tokens.patches(squares.merge(mergers['main'], visual.values), grids, deepstack)
        if self.off_grid is None:
            return patches
        appended = visual.off_grid()
        return Tokens.join([patches, Tokens(self.off_grid(appended.values), appended.mask)])


class _Squares:
    """Indexes the merge squares of all frames, so that one gather handles grids of any sizes."""

    def __init__(self, grids: list[tuple[int, int]], size: int, device: torch.device) -> None:
        patches = [
            torch.arange(height * width * size**2).view(height, size, width, size).transpose(1, 2)
            for height, width in grids
        ]
        counts = torch.tensor([height * width for height, width in grids])
        self.shape = len(grids), int(counts.max())
        is_square = torch.arange(self.shape[1]) < counts[:, None]
        self.rows, self.columns = to_device(is_square.nonzero(), device).unbind(1)  # (N,) each
        self.patches = to_device(torch.cat([each.reshape(-1, size**2) for each in patches]), device)

    def merge(self, merger: nn.Module, values: Tensor) -> Tensor:
        """Merges `(F, patches, D)` into `(F, squares, text_width)`, padded with zeros."""
        merged = merger(values[self.rows[:, None], self.patches].flatten(1))  # (N, width)
        padded = merged.new_zeros(*self.shape, merged.shape[1])
        return padded.index_put((self.rows, self.columns), merged)


@LLMS.register_module()
class Qwen3VLLM(HFCausalLM):
    """The language model of Qwen3-VL, with multimodal RoPE and DeepStack.

    A patch has three position ids: time, row and column. Its DeepStack features are added to the
    outputs of the first layers.

    Args:
        pretrained: A Hugging Face Hub name or a folder. None gives random weights.
        template: A name from `TEMPLATES`, or a dict of a `Template`'s fields.
        **options: The other arguments of `HFCausalLM`.
    """

    def __init__(
        self, pretrained: str | None = QWEN3_VL, template: Any = 'qwen3_vl', **options: Any
    ) -> None:
        super().__init__(pretrained, template=template, **options)

    def choose_model(
        self, pretrained: str | None, architecture: Mapping | str | None
    ) -> tuple[Any, Any]:
        from hopmm.utils.compat.transformers_qwen3_vl import Qwen3VLTextForCausalLM

        settings = read_architecture(pretrained, architecture, 'text_config', ('qwen3_vl_text',))
        if not isinstance(architecture, Mapping):  # the whole model's config decides this
            whole = read_config(architecture or str(pretrained))
            settings['tie_word_embeddings'] = getattr(whole, 'tie_word_embeddings', False)
        return Qwen3VLTextForCausalLM, Qwen3VLTextForCausalLM.config_class(**settings)

    def export(self, folder: Path) -> dict[str, Any]:
        settings = super().export(folder)
        self.lm.model.config.architectures = ['Qwen3VLTextModel']  # the class that transformers has
        self.lm.model.config.save_pretrained(folder)
        return settings

    def compute_position_ids(
        self, mask: Tensor, is_frame: Tensor, visual: Tokens
    ) -> tuple[Tensor, dict]:
        device = mask.device
        mask, is_frame, is_real = map(on_host, (mask, is_frame, visual.mask))
        grids = torch.tensor(visual.grids or [(0, 0)] * len(is_real))
        heights, widths = grids[:, :1], grids[:, 1:]  # (F, 1)
        cells = torch.arange(is_real.shape[1])
        on_grid = cells < heights * widths  # (F, N)
        # `offsets` is each frame token's distance from the running position on each axis, and
        # `steps` is how far the token advances that position. A grid advances it only once, at its
        # last token, by the length of its longer side.
        rows, columns = cells // widths.clamp(min=1), cells % widths.clamp(min=1)
        offsets = torch.stack([torch.zeros_like(rows), rows, columns]) * on_grid
        is_last = cells == (cells * (on_grid & is_real)).amax(dim=1, keepdim=True)
        steps = torch.where(on_grid, is_last * torch.maximum(heights, widths), 1)

        moves = mask.long().masked_scatter(is_frame, steps[is_real])
        positions = (moves.cumsum(1) - moves).repeat(3, 1, 1)
        positions[:, is_frame] += offsets[:, is_real]
        if visual.side is None:
            return to_device(positions, device), {}
        has_deepstack = (on_grid & is_real)[:, : visual.side.shape[1]]
        takes_deepstack = is_frame.masked_scatter(is_frame, on_grid[is_real])
        return to_device(positions, device), {
            'visual_pos_masks': to_device(takes_deepstack, device),
            'deepstack_visual_embeds': list(select_masked(visual.side, has_deepstack).unbind(1)),
        }
