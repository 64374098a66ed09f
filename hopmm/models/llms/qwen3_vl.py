from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hopmm.models.llms.causal_lm import HFCausalLM
from hopmm.models.pretrained.hub import QWEN3_VL, read_architecture, read_config
from hopmm.registry import LLMS
from hopmm.structures import Tokens
from hopmm.structures.transfer import on_host, select_masked, to_device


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
