"""What hopmm knows about a family of models beyond transformers' conventions, by `model_type`."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from hopmm.config.plugins import import_installed_plugins
from hopmm.registry import FAMILIES


class Family:
    """What hopmm must know about a family of models, beyond transformers' conventions.

    The defaults suit any VLM. A subclass overrides what differs, and is registered under the
    `model_type` of its transformers config, with `@FAMILIES.register_module('my_vlm')`.

    Examples:
        >>> from hopmm.models import Family
        >>> class MyVLM(Family):
        ...     copies_prefix = True
        >>> MyVLM().copies_prefix, MyVLM().packs
        (True, False)
    """

    packs = False
    """Whether several questions may be packed into one sequence, under a block attention mask.

    That is exact only if all layers use causal attention, and accept any mask and position ids. A
    VLM packs if its own family and that of its `text_config` both do.
    """
    copies_prefix = False
    """Whether each question may continue from a copy of the KV cache of its clip's prefix."""
    reads_embeddings_only = False
    """Whether the LLM gets frames as embeddings only, with 1D position ids and causal attention.

    Only then can vLLM run the LLM behind hopmm.
    """
    tiles_lone_frames_only = False
    """Whether the processor treats a frame differently when the prompt has several."""
    reads_video = False
    """Whether a video goes through the processor's video input. `check-base` tests that."""
    reasoning_tokens: Sequence[tuple[str, str]] = (
        ('<think>', '</think>'),
        ('<|channel>', '<channel|>'),
    )
    """The tokens that open and close reasoning. The first pair that the model has is used."""
    template: str | None = None
    """For `HFCausalLM`, a name from `TEMPLATES`. With `base`, the model's chat template is used."""

    def patch_grid(self, image_inputs: Mapping[str, Tensor], config: Any) -> Tensor | None:
        """Locates a frame's patches in the tower's output, for `hopmm explain` and Efficient HoP.

        Args:
            image_inputs: The image processor's output for the frame.
            config: The transformers config of the whole model.

        Returns:
            Indices into the tower's flattened tokens, `(H, W)`, which cover the whole frame. For a
                tiled frame they are those of its thumbnail. None if the layout is unknown.
        """
        return None

    def image_options(self, processor: Any, images: Any, tokens: int) -> dict[str, Any]:
        """Lowers the resolution, for a clip that is over `model.max_visual_tokens`.

        Args:
            processor: The base's processor.
            images: Its image processor, with `model.processor` built in.
            tokens: The most tokens that an image may take.

        Returns:
            Options of the image processor. With none, tiling is turned off. If the frames are still
                too large, hopmm scales them down.
        """
        return {}

    def video_options(
        self, videos: Any, size: Any, tokens: int, rows: int, at_once: int
    ) -> dict[str, Any]:
        """Sets a video's resolution, for a family in which it is not fixed.

        Args:
            videos: The base's video processor.
            size: The image processor's `size`, if `model.processor` sets it. Otherwise None.
            tokens: The most tokens that one set of patches may take, or 0 for any number.
            rows: How many sets of patches the whole video becomes.
            at_once: How many of them the processor will be given in one call.

        Returns:
            Options of the video processor.
        """
        return {}

    def shrink(self, architecture: dict[str, Any]) -> dict[str, Any]:
        """Fixes up a config that `--tiny` has shrunk, if the family has size settings of its own.

        Args:
            architecture: The shrunk transformers config, as a dict.

        Returns:
            The config to build. By default, the same one.
        """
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
    reads_video = True

    def image_options(self, processor: Any, images: Any, tokens: int) -> dict[str, Any]:
        size = _pixel_range(images, images.size.shortest_edge, images.size.longest_edge, tokens)
        return {'size': size, 'min_pixels': None, 'max_pixels': None}

    def video_options(
        self, videos: Any, size: Any, tokens: int, rows: int, at_once: int
    ) -> dict[str, Any]:
        own, frames = size or videos.size, 1 if size else self.frames_in_size(videos, rows)
        edges = _pixel_range(
            videos, own['shortest_edge'] / frames, own['longest_edge'] / frames, tokens
        )
        return {'size': {k: v * self.frames_in_size(videos, at_once) for k, v in edges.items()}}

    def frames_in_size(self, videos: Any, rows: int) -> int:
        """How many frames' pixels the video processor's `size` counts together."""
        return rows * videos.temporal_patch_size

    def patch_grid(self, image_inputs: Mapping[str, Tensor], config: Any) -> Tensor:
        """Undoes the tower's order, in which the patches of each merge square are consecutive."""
        _, height, width = image_inputs['image_grid_thw'][0].tolist()
        side = config.vision_config.spatial_merge_size
        squares = self.square_places(image_inputs['image_grid_thw'], config.vision_config)
        patches = squares[:, None] * side**2 + torch.arange(side**2)
        return patches.view(-1, width // side, side, side).transpose(1, 2).reshape(height, width)

    def square_places(self, grid_thw: Tensor, vision_config: Any) -> Tensor:
        """Returns the tower's index of each merge square, for squares in row-major order."""
        return torch.arange(int(grid_thw.prod()) // vision_config.spatial_merge_size**2)


@FAMILIES.register_module('qwen2_5_vl')
class Qwen25VL(Qwen3VL):
    def frames_in_size(self, videos: Any, rows: int) -> int:
        return 1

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
    # It cannot pack: a block mask would lose its sliding windows and bidirectional image attention.
    copies_prefix = True

    def patch_grid(self, image_inputs: Mapping[str, Tensor], config: Any) -> Tensor:
        return _tile_grid(image_inputs, config, tile=0)  # pan-and-scan's crops come after it


@FAMILIES.register_module('internvl')
class InternVL(FullAttention):
    reads_embeddings_only = True
    reads_video = True

    def image_options(self, processor: Any, images: Any, tokens: int) -> dict[str, Any]:
        tiles = tokens // processor.image_seq_length - 1  # and the thumbnail
        return {'max_patches': min(tiles, images.max_patches)} if tiles > 1 else {}

    def patch_grid(self, image_inputs: Mapping[str, Tensor], config: Any) -> Tensor:
        return _tile_grid(image_inputs, config, tile=-1, class_tokens=1)


@FAMILIES.register_module(['idefics3', 'smolvlm'])
class SmolVLM(FullAttention):
    reads_embeddings_only = True
    reads_video = True  # SmolVLM2 only, since the first has no video processor
    template = 'smolvlm'

    def image_options(self, processor: Any, images: Any, tokens: int) -> dict[str, Any]:
        side = math.isqrt(max(tokens // processor.image_seq_len - 1, 0))  # and the thumbnail
        edge = min(side * images.max_image_size['longest_edge'], images.size.longest_edge)
        return {'size': {'longest_edge': edge}} if side > 1 else {}

    def patch_grid(self, image_inputs: Mapping[str, Tensor], config: Any) -> Tensor:
        return _tile_grid(image_inputs, config, tile=-1)


@FAMILIES.register_module('llava')
class LLaVA(FullAttention):
    """LLaVA has no patch grid over the whole frame, because its processor takes a centre crop."""

    reads_embeddings_only = True
    template = 'vicuna_v1'


@FAMILIES.register_module('llava_onevision')
class LLaVAOneVision(FullAttention):
    reads_embeddings_only = True
    reads_video = True
    tiles_lone_frames_only = True

    def patch_grid(self, image_inputs: Mapping[str, Tensor], config: Any) -> Tensor | None:
        if 'pixel_values_videos' in image_inputs:
            return _tile_grid({'pixel_values': image_inputs['pixel_values_videos']}, config, tile=0)
        is_padded = image_inputs['batch_num_images'][0] > 1
        return None if is_padded else _tile_grid(image_inputs, config, tile=0)


def patch_size_of(vision_config: Any) -> int | None:
    size = getattr(vision_config, 'patch_size', None)
    return size[0] if isinstance(size, list | tuple) else size


def _pixel_range(processor: Any, least: float, most: float, tokens: int) -> dict[str, int]:
    """Returns Qwen's `size` for a frame of at most `tokens`, where that is not 0."""
    limit = tokens * (processor.patch_size * processor.merge_size) ** 2 or math.inf
    # A small frame's sides are rounded up, so the lower bound stays clear of the limit.
    return {'shortest_edge': int(min(least, limit / 2)), 'longest_edge': int(min(most, limit))}


def _tile_grid(
    image_inputs: Mapping[str, Tensor], config: Any, tile: int, class_tokens: int = 0
) -> Tensor:
    """Returns one tile's patch indices, for a tower that encodes each tile in row-major order."""
    *leading, _, height, width = image_inputs['pixel_values'].shape
    patch_size = patch_size_of(config.vision_config) or 1
    rows, columns = height // patch_size, width // patch_size
    tokens = torch.arange(leading[-1] * (class_tokens + rows * columns)).view(leading[-1], -1)
    return tokens[tile, class_tokens:].view(rows, columns)
