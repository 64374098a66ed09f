from collections import OrderedDict
from dataclasses import replace

from torch import nn

from hopmm.models.adapters.base import Adapter
from hopmm.models.checkpoints.hub import LLAVA
from hopmm.models.checkpoints.pretrained import Pretrained
from hopmm.registry import ADAPTERS
from hopmm.structures import Tokens

_LAYOUTS = ({'multi_modal_projector.': ''}, {'model.multi_modal_projector.': ''})


@ADAPTERS.register_module()
class MLPAdapter(Adapter):
    """LLaVA-1.5's projector: two linear layers on each token."""

    def __init__(self, visual_width: int, text_width: int, pretrained: str | None = LLAVA) -> None:
        super().__init__()
        layers: OrderedDict[str, nn.Module] = OrderedDict(
            linear_1=nn.Linear(visual_width, text_width),
            activation=nn.GELU(),
            linear_2=nn.Linear(text_width, text_width),
        )
        self.projector = Pretrained(nn.Sequential(layers), pretrained, _LAYOUTS)

    def forward(self, visual: Tokens) -> Tokens:
        return replace(visual, values=self.projector(visual.values))
