from collections.abc import Mapping, Sequence

from torch import Tensor
from transformers import CLIPVisionConfig, CLIPVisionModel
from transformers.image_utils import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

from hopmm.errors import UserError
from hopmm.models.encoders.base import Encoder, tower_layouts
from hopmm.models.pretrained.hub import LLAVA, read_architecture, read_config, reading
from hopmm.models.pretrained.modules import Backbone
from hopmm.models.pretrained.weights import VLM_PARTS, find_layout
from hopmm.registry import MODELS
from hopmm.structures import Context, Features, InView, Rendering, View
from hopmm.structures.renderings import standardize

_LAYOUTS = tower_layouts(
    *(
        f'{tower}.{inner}'
        for tower in (
            'model.vision_tower.vision_tower',  # the original LLaVA, where it was saved again
            'vision_tower',  # llava-hf
            'model.vision_tower',  # the same, as newly saved
            'visual_encoder',  # xtuner
        )
        for inner in ('vision_model.', '')
    )
)


@MODELS.register_module()
class CLIPEncoder(Encoder):
    """CLIP's frozen vision tower, from a CLIP checkpoint or a LLaVA checkpoint in any layout.

    Args:
        pretrained: A hub name or a local folder. None gives random weights, and needs
            `architecture`.
        architecture: A dict of the model's transformers config, or the name of a model that has
            that config. By default, the config of `pretrained`.
        layer: The index of the hidden state to use. LLaVA uses the second to last.
        view: `pad` centres the frame on a square, as LLaVA-1.5 was trained. `stretch` fills the
            square.
    """

    def __init__(
        self,
        pretrained: str | None = LLAVA,
        architecture: Mapping | str | None = None,
        layer: int = -2,
        view: str = 'pad',
    ) -> None:
        super().__init__()
        settings = read_architecture(pretrained, architecture, 'vision_config', ('clip',))
        config = CLIPVisionConfig(**settings)
        if layer not in range(-config.num_hidden_layers - 1, config.num_hidden_layers + 1):
            raise UserError(f'layer is {layer}, in a tower of {config.num_hidden_layers} layers')
        source = _tower_source(pretrained) if pretrained and not architecture else pretrained
        self.tower = Backbone(
            CLIPVisionModel, config, source, _LAYOUTS, ['position_ids'], others=VLM_PARTS
        )
        self.layer = layer
        self.view = View(view, config.image_size, config.patch_size)
        self.out_width = config.hidden_size

    def renderings(self, view: View) -> Sequence[Rendering]:
        return [InView(view)]

    def extract(self, context: Context) -> Features:
        return {'patches': self.hidden_states(context)[self.layer][:, 1:]}  # without CLS

    def hidden_states(self, context: Context) -> Sequence[Tensor]:
        pixels = standardize(context.images(), OPENAI_CLIP_MEAN, OPENAI_CLIP_STD)
        return self.tower(pixel_values=pixels, output_hidden_states=True).hidden_states


def _tower_source(pretrained: str) -> str:
    """Finds the tower's weights. An original LLaVA has none, and names the CLIP that has them."""
    named = getattr(read_config(pretrained), 'mm_vision_tower', None)
    with reading(pretrained):
        return named if named and not find_layout(pretrained, _LAYOUTS[:2])[1] else pretrained
