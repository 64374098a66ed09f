from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hopmm.models.llms.causal_lm import HFCausalLM
from hopmm.models.pretrained.hub import QWEN3_VL, read_architecture, read_config
from hopmm.registry import LLMS
from hopmm.structures import Tokens


@LLMS.register_module()
class Qwen3VLLM(HFCausalLM):
    """Qwen3-VL's LLM. A patch has a time, a row and a column for its position, and its side
    features are added to the first layers' outputs. The arguments are `HFCausalLM`'s.
    """

    def __init__(
        self, pretrained: str | None = QWEN3_VL, template: Any = 'qwen3_vl', **options: Any
    ) -> None:
        super().__init__(pretrained, template=template, **options)

    def choose_model(
        self, pretrained: str | None, architecture: Mapping | str | None
    ) -> tuple[Any, Any]:
        from hopmm.compat.transformers_qwen3_vl import Qwen3VLTextForCausalLM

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

    def place(self, mask: Tensor, is_frame: Tensor, visual: Tokens) -> tuple[Tensor, dict]:
        # For each of the frames' tokens: how far it lies from the running position on each axis,
        # and how far it moves that on. A grid does so once, at its last token, by its longer side.
        offsets, steps = mask.new_zeros(3, *visual.mask.shape).long(), visual.mask.long()
        on_grid = torch.zeros_like(visual.mask)
        for row, (height, width) in enumerate(visual.grids or ()):
            cells = torch.arange(height * width, device=mask.device)
            offsets[1:, row, cells] = torch.stack([cells // width, cells % width])
            steps[row, cells] = (cells == (cells * visual.mask[row, cells]).max()) * max(
                height, width
            )
            on_grid[row, cells] = True

        moves = mask.long().masked_scatter(is_frame, steps[visual.mask])
        positions = (moves.cumsum(1) - moves).repeat(3, 1, 1)
        positions[:, is_frame] += offsets[:, visual.mask]
        if visual.side is None:
            return positions, {}
        has_side = (on_grid & visual.mask)[:, : visual.side.shape[1]]
        return positions, {
            'visual_pos_masks': is_frame.masked_scatter(is_frame, on_grid[visual.mask]),
            'deepstack_visual_embeds': list(visual.side[has_side].unbind(1)),
        }
