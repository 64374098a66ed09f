"""What hopmm knows about a family of models beyond transformers' conventions, by `model_type`."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from hopmm.config.plugins import import_installed_plugins
from hopmm.registry import FAMILIES


class Family:
    """The defaults suit any VLM. A subclass, registered in `FAMILIES`, states what differs.

    Examples:
        >>> @FAMILIES.register_module('my_vlm')  # its config's model_type
        ... class MyVLM(Family):
        ...     copies_prefix = True
    """

    packs = False
    """Whether several questions may share a sequence, under a block mask. That is exact only if
    all layers use causal attention, and take any mask and position ids. A VLM packs if its own
    family and that of its `text_config` both do."""
    copies_prefix = False
    """Whether each question may continue a copy of the KV cache of its clip's prefix."""
    reads_embeddings_only = False
    """Whether all that its LLM gets of a frame is token embeddings, with plain positions and causal
    attention. Only then can vLLM run it behind hopmm."""
    tiles_lone_frames_only = False
    """Whether the processor treats a frame differently when the prompt has several."""
    reasoning_tokens: Sequence[tuple[str, str]] = (
        ('<think>', '</think>'),
        ('<|channel>', '<channel|>'),
    )
    """The tokens that open and close a model's reasoning. The first pair that it has counts."""
    template: str | None = None
    """For `HFCausalLM`, a name from `TEMPLATES`. With `base`, the model's chat template is used."""

    def patch_grid(self, image_inputs: Mapping[str, Tensor], config: Any) -> Tensor | None:
        """Where the patches of one frame lie, for `hopmm explain` and Efficient HoP.

        Args:
            image_inputs: What the processor makes of the frame.
            config: The whole model's.

        Returns:
            (H, W) indices into the tower's flattened tokens, which cover the whole frame. For a
            tiled frame they are those of its thumbnail. None if that is not known.
        """
        return None

    def shrink(self, architecture: dict[str, Any]) -> dict[str, Any]:
        """Mends the config that `--tiny` has shrunk, if the family has sizes of its own."""
        return architecture


def family_of(model_type: str) -> Family:
    if model_type not in FAMILIES.module_dict:
        import_installed_plugins()
    return FAMILIES.module_dict.get(model_type, Family)()


@FAMILIES.register_module(['llama', 'qwen2', 'qwen3'])
@FAMILIES.register_module(['qwen2_5_vl_text', 'qwen3_vl_text', 'qwen3_vl_moe_text'])
class FullAttention(Family):
    packs = True
    copies_prefix = True


@FAMILIES.register_module(['qwen3_vl', 'qwen3_vl_moe'])
class Qwen3VL(FullAttention):
    def patch_grid(self, image_inputs: Mapping[str, Tensor], config: Any) -> Tensor:
        """The tower has the patches square by square, as its merger takes them."""
        _, height, width = image_inputs['image_grid_thw'][0].tolist()
        side = config.vision_config.spatial_merge_size
        squares = self.square_places(image_inputs['image_grid_thw'], config.vision_config)
        patches = squares[:, None] * side**2 + torch.arange(side**2)
        return patches.view(-1, width // side, side, side).transpose(1, 2).reshape(height, width)

    def square_places(self, grid_thw: Tensor, vision_config: Any) -> Tensor:
        """For each square, row by row, its place in the tower's order."""
        return torch.arange(int(grid_thw.prod()) // vision_config.spatial_merge_size**2)


@FAMILIES.register_module('qwen2_5_vl')
class Qwen25VL(Qwen3VL):
    def square_places(self, grid_thw: Tensor, vision_config: Any) -> Tensor:
        from transformers.vision_utils import get_vision_window_index

        by_window, _ = get_vision_window_index(
            grid_thw,
            vision_config.spatial_merge_size,
            vision_config.window_size,
            vision_config.patch_size,
        )
        return by_window.argsort()


@FAMILIES.register_module(['qwen3_5', 'qwen3_5_moe'])
class Qwen35(Qwen3VL):
    packs = False  # linear attention would carry one question into the next


@FAMILIES.register_module('gemma3')
class Gemma3(Family):
    copies_prefix = True  # a block mask would lose its sliding windows and two-way image attention

    def patch_grid(self, image_inputs: Mapping[str, Tensor], config: Any) -> Tensor:
        return _tile_grid(image_inputs, config, tile=0)  # pan-and-scan's crops follow


@FAMILIES.register_module('internvl')
class InternVL(FullAttention):
    reads_embeddings_only = True

    def patch_grid(self, image_inputs: Mapping[str, Tensor], config: Any) -> Tensor:
        return _tile_grid(image_inputs, config, tile=-1, class_tokens=1)


@FAMILIES.register_module(['idefics3', 'smolvlm'])
class SmolVLM(FullAttention):
    reads_embeddings_only = True
    template = 'smolvlm'

    def patch_grid(self, image_inputs: Mapping[str, Tensor], config: Any) -> Tensor:
        return _tile_grid(image_inputs, config, tile=-1)


@FAMILIES.register_module('llava')
class LLaVA(FullAttention):
    """It has no grid, since its processor crops a frame to the centre."""

    reads_embeddings_only = True
    template = 'vicuna_v1'


@FAMILIES.register_module('llava_onevision')
class LLaVAOneVision(FullAttention):
    reads_embeddings_only = True
    tiles_lone_frames_only = True

    def patch_grid(self, image_inputs: Mapping[str, Tensor], config: Any) -> Tensor | None:
        is_padded = image_inputs['batch_num_images'][0] > 1
        return None if is_padded else _tile_grid(image_inputs, config, tile=0)


def patch_size_of(vision_config: Any) -> int | None:
    size = getattr(vision_config, 'patch_size', None)
    return size[0] if isinstance(size, list | tuple) else size


def _tile_grid(
    image_inputs: Mapping[str, Tensor], config: Any, tile: int, class_tokens: int = 0
) -> Tensor:
    """For a tower that sees each tile on its own, row by row."""
    *leading, _, height, width = image_inputs['pixel_values'].shape
    patch_size = patch_size_of(config.vision_config) or 1
    rows, columns = height // patch_size, width // patch_size
    tokens = torch.arange(leading[-1] * (class_tokens + rows * columns)).view(leading[-1], -1)
    return tokens[tile, class_tokens:].view(rows, columns)
