from collections import OrderedDict
from dataclasses import replace

from torch import nn
from torch.nn.functional import adaptive_avg_pool2d

from hopmm.errors import UserError, require_positive_int
from hopmm.models.adapters.base import Adapter
from hopmm.models.pretrained.hub import LLAVA
from hopmm.models.pretrained.modules import Pretrained
from hopmm.models.pretrained.weights import VLM_PARTS
from hopmm.registry import ADAPTERS
from hopmm.structures import Tokens
from hopmm.structures.tokens import flatten_maps

_LAYOUTS = (
    {'multi_modal_projector.': ''},  # llava-hf
    {'model.multi_modal_projector.': ''},  # the same, as newly saved
    # The original LLaVA; then xtuner's .pth, its converted folder, and that folder's projector/.
    *(
        {f'{prefix}.0.': 'linear_1.', f'{prefix}.2.': 'linear_2.'}
        for prefix in ('model.mm_projector', 'projector.model', 'projector/model', 'model')
    ),
)


@ADAPTERS.register_module()
class MLPAdapter(Adapter):
    """LLaVA-1.5's projector: two linear layers with a GELU between them, applied to each token.

    Args:
        visual_width: The width of the encoder's tokens. Injected.
        text_width: The width of the LLM's embeddings. Injected.
        pretrained: The hub name or path of a LLaVA checkpoint. None gives random weights.
        pool_to: Average-pools the projected patches to a square grid of this side, so that more
            frames fit the LLM's context.
        allow_mismatch: Whether to accept an encoder or an LLM that the pretrained weights were not
            trained with.
    """

    def __init__(
        self,
        visual_width: int,
        text_width: int,
        pretrained: str | None = LLAVA,
        pool_to: int | None = None,
        allow_mismatch: bool = False,
    ) -> None:
        super().__init__()
        if pool_to is not None:
            require_positive_int('pool_to', pool_to)
        layers: OrderedDict[str, nn.Module] = OrderedDict(
            linear_1=nn.Linear(visual_width, text_width),
            activation=nn.GELU(),
            linear_2=nn.Linear(text_width, text_width),
        )
        self.projector = Pretrained(nn.Sequential(layers), pretrained, _LAYOUTS, others=VLM_PARTS)
        self.pool_to = pool_to
        self.allow_mismatch = allow_mismatch

    def forward(self, visual: Tokens) -> Tokens:
        tokens = replace(visual, values=self.projector(visual.values), side=None)
        if self.pool_to is None:
            return tokens
        if len(set(tokens.grids or ())) != 1:
            raise UserError('model.adapter.pool_to needs an encoder with one grid for all frames')
        maps, grid = tokens.maps(), (self.pool_to, self.pool_to)
        pooled = Tokens.dense(flatten_maps(adaptive_avg_pool2d(maps, grid)), [grid] * len(maps))
        return Tokens.join([pooled, tokens.off_grid()])
