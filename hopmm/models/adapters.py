"""Adapters, or projectors, which map the fused tokens to the LLM's width."""

from collections import OrderedDict
from dataclasses import replace

from torch import nn
from torch.nn.functional import adaptive_avg_pool2d

from hopmm.errors import UserError, require_positive_int
from hopmm.models.pairing import check_pairing
from hopmm.models.pretrained.hub import LLAVA, SMOLVLM, read_config
from hopmm.models.pretrained.modules import Pretrained, pretrained_parts
from hopmm.models.pretrained.weights import VLM_PARTS
from hopmm.registry import ADAPTERS
from hopmm.structures import Tokens
from hopmm.structures.tokens import flatten_maps

_MLP_LAYOUTS = (
    {'multi_modal_projector.': ''},  # llava-hf
    {'model.multi_modal_projector.': ''},  # the same, as newly saved
    # The original LLaVA; then xtuner's .pth, its converted folder, and that folder's projector/.
    *(
        {f'{prefix}.0.': 'linear_1.', f'{prefix}.2.': 'linear_2.'}
        for prefix in ('model.mm_projector', 'projector.model', 'projector/model', 'model')
    ),
)
_CONNECTOR_LAYOUTS = ({'model.connector.modality_projection.proj.': ''},)


class Adapter(nn.Module):
    """The base class of adapters, or projectors, which map the fused tokens to the LLM's width.

    Implement `forward`, and register the class in `ADAPTERS`. A constructor gets the injected
    arguments that it names:

    - `visual_width`: the width of the encoder's tokens.
    - `text_width`: the width of the LLM's embeddings.
    - `side_layers`: how many layers of DeepStack features the encoder gives.
    - `off_grid_tokens`: whether the fusion appends tokens after the patches.

    Examples:
        >>> from dataclasses import replace
        >>> import torch
        >>> from hopmm.models import Adapter
        >>> from hopmm.structures import Tokens
        >>> class LinearAdapter(Adapter):
        ...     def __init__(self, visual_width, text_width):
        ...         super().__init__()
        ...         self.linear = torch.nn.Linear(visual_width, text_width)
        ...
        ...     def forward(self, visual):
        ...         return replace(visual, values=self.linear(visual.values), side=None)
        >>> LinearAdapter(16, 48)(Tokens.dense(torch.zeros(2, 9, 16))).values.shape
        torch.Size([2, 9, 48])
    """

    allow_mismatch = True
    """If False, pretrained weights need the encoder and the LLM that they were trained with."""

    def forward(self, visual: Tokens) -> Tokens:
        """Maps the fused tokens to the LLM's input embeddings.

        Args:
            visual: The fused tokens, `(F, T, visual_width)`.

        Returns:
            Tokens of width `text_width` for the same F frames. Their number may differ from T.
        """
        raise NotImplementedError

    def check_neighbours(self, encoder: nn.Module, llm: nn.Module) -> None:
        """Raises `UserError` if the pretrained weights were made for another encoder or LLM."""
        if not self.allow_mismatch:
            for source in {part.source for part in pretrained_parts(self).values() if part.source}:
                check_pairing(source, encoder, llm)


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
        self.projector = Pretrained(
            nn.Sequential(layers), pretrained, _MLP_LAYOUTS, others=VLM_PARTS
        )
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


@ADAPTERS.register_module()
class PixelShuffleAdapter(Adapter):
    """SmolVLM's connector: a pixel shuffle and a linear layer make one token of each patch square.

    Args:
        visual_width: The width of the encoder's tokens. Injected.
        text_width: The width of the LLM's embeddings. Injected.
        off_grid_tokens: Whether the fusion appends tokens after the patches. These get a new linear
            projection of their own. Injected.
        pretrained: The hub name or folder of a SmolVLM checkpoint. None gives random weights, and
            needs `scale_factor`.
        scale_factor: The side of a square, in patches. By default, that of `pretrained`.
        allow_mismatch: Whether to accept an encoder or an LLM that the pretrained weights were not
            trained with.
    """

    def __init__(
        self,
        visual_width: int,
        text_width: int,
        off_grid_tokens: bool = False,
        pretrained: str | None = SMOLVLM,
        scale_factor: int | None = None,
        allow_mismatch: bool = False,
    ) -> None:
        super().__init__()
        if scale_factor is None and pretrained is not None:
            scale_factor = getattr(read_config(pretrained), 'scale_factor', None)
        if scale_factor is None:
            raise UserError('give a SmolVLM as `pretrained`, or `scale_factor`')
        require_positive_int('scale_factor', scale_factor)
        self.scale_factor = scale_factor
        self.settings_from_files = {'scale_factor': scale_factor}  # for an export
        projection = nn.Linear(visual_width * scale_factor**2, text_width, bias=False)
        self.projector = Pretrained(projection, pretrained, _CONNECTOR_LAYOUTS, others=VLM_PARTS)
        self.allow_mismatch = allow_mismatch
        self.off_grid = nn.Linear(visual_width, text_width) if off_grid_tokens else None

    def forward(self, visual: Tokens) -> Tokens:
        grids, scale = set(visual.grids or ()), self.scale_factor
        if len(grids) != 1 or any(length % scale for grid in grids for length in grid):
            raise UserError(
                f'model.adapter needs one grid that scale_factor {scale} divides, '
                f'and the encoder gives {sorted(grids)}'
            )
        ((height, width),) = grids
        rows, count = len(visual.values), height * width
        squares = visual.values[:, :count].reshape(rows, height // scale, scale, width // scale, -1)
        merged = squares.transpose(2, 3).reshape(rows, count // scale**2, -1)
        patches = Tokens.dense(self.projector(merged), [(height // scale, width // scale)] * rows)
        if self.off_grid is None:
            return patches
        appended = visual.off_grid()
        return Tokens.join([patches, Tokens(self.off_grid(appended.values), appended.mask)])
