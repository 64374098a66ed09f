from collections.abc import Mapping

from torchvision.transforms.functional import normalize
from transformers import CLIPVisionConfig, CLIPVisionModel
from transformers.image_utils import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

from hopmm.errors import UserError
from hopmm.models.checkpoints.hub import LLAVA, read_architecture
from hopmm.models.checkpoints.pretrained import Backbone
from hopmm.models.encoders.base import Encoder, tower_layouts
from hopmm.registry import MODELS
from hopmm.structures import Context, Features, View

_LAYOUTS = tower_layouts(
    'vision_tower.vision_model.',
    'model.vision_tower.vision_model.',
    'vision_tower.',
    'model.vision_tower.',
)


@MODELS.register_module()
class CLIPEncoder(Encoder):
    """CLIP's frozen vision tower, from a CLIP or a llava-hf checkpoint.

    Args:
        layer: Which of the hidden states to take. LLaVA takes the last but one.
        view: `pad`, as LLaVA-1.5 was trained, or `stretch`.
    """

    def __init__(
        self,
        pretrained: str | None = LLAVA,
        architecture: Mapping | None = None,
        layer: int = -2,
        view: str = 'pad',
    ) -> None:
        super().__init__()
        settings = read_architecture(pretrained, architecture, 'vision_config', ('clip',))
        config = CLIPVisionConfig(**settings)
        if layer not in range(-config.num_hidden_layers - 1, config.num_hidden_layers + 1):
            raise UserError(f'layer is {layer}, in a tower of {config.num_hidden_layers} layers')
        self.tower = Backbone(CLIPVisionModel, config, pretrained, _LAYOUTS, ['position_ids'])
        self.layer = layer
        self.view = View(view, config.image_size, config.patch_size)
        self.out_width = config.hidden_size

    def extract(self, context: Context) -> Features:
        pixels = normalize(context.images(), OPENAI_CLIP_MEAN, OPENAI_CLIP_STD)
        states = self.tower(pixel_values=pixels, output_hidden_states=True).hidden_states
        return {'patches': states[self.layer][:, 1:]}  # without CLS
