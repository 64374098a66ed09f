"""Qwen3-VL's vision tower and LLM as separate classes, which transformers does not provide.

This module is imported on demand, since transformers 4.48 lacks Qwen3-VL.

Can be removed when transformers has a class for each.
"""

from typing import Any

import transformers
from torch import nn

from hopmm.errors import UserError
from hopmm.utils.compat.transformers_versions import UPGRADE

if transformers.__version__.startswith('4.'):
    raise UserError(f'Qwen3-VL needs transformers 5: {UPGRADE}')


class Qwen3VLTower(transformers.Qwen3VLVisionModel):
    """The vision tower without its patch mergers, so that it outputs single patches."""

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.merger = nn.Identity()
        self.deepstack_merger_list = nn.ModuleList(
            nn.Identity() for _ in config.deepstack_visual_indexes
        )


class Qwen3VLTextForCausalLM(transformers.Qwen3ForCausalLM):
    config_class = transformers.Qwen3VLTextConfig

    def __init__(self, config: Any) -> None:
        transformers.PreTrainedModel.__init__(self, config)
        self.model = transformers.Qwen3VLTextModel(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()
