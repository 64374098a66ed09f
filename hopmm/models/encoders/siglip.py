from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image
from transformers import SiglipVisionConfig, SiglipVisionModel

from hopmm.models.encoders.base import Encoder, tower_layouts
from hopmm.models.pretrained.hub import SMOLVLM, read_architecture
from hopmm.models.pretrained.modules import Backbone
from hopmm.models.pretrained.weights import VLM_PARTS
from hopmm.registry import MODELS
from hopmm.structures import Context, Features, Frame, Rendering, View

_FAMILIES = ('siglip', 'idefics3', 'smolvlm')
_LAYOUTS = tower_layouts('model.vision_model.')


@MODELS.register_module()
class SigLIPEncoder(Encoder):
    """SigLIP's frozen vision tower, from a SigLIP or a SmolVLM checkpoint.

    Args:
        pretrained: A hub name or a local folder. None gives random weights, and needs
            `architecture`.
        architecture: A dict of the model's transformers config, or the name of a model that has
            that config. By default, the config of `pretrained`.
        view: `stretch` fills the square, as SmolVLM does without image splitting. `pad` centres the
            frame on it.
    """

    def __init__(
        self,
        pretrained: str | None = SMOLVLM,
        architecture: Mapping | str | None = None,
        view: str = 'stretch',
    ) -> None:
        super().__init__()
        settings = read_architecture(pretrained, architecture, 'vision_config', _FAMILIES)
        settings.pop('model_type', None)  # SmolVLM's tower is SigLIP under another name
        config = SiglipVisionConfig(**{**settings, 'vision_use_head': False})
        self.tower = Backbone(
            SiglipVisionModel, config, pretrained, _LAYOUTS, ['.head.'], others=VLM_PARTS
        )
        self.view = View(view, config.image_size, config.patch_size)
        self.out_width = config.hidden_size

    def renderings(self, view: View) -> Sequence[Rendering]:
        return [AsSmolVLM(self.view)]

    def extract(self, context: Context) -> Features:
        images = context.images(rendering=AsSmolVLM(self.view))
        return {'patches': self.tower(pixel_values=images * 2 - 1).last_hidden_state}


@dataclass(frozen=True)
class AsSmolVLM:
    """Resizes as SmolVLM's processor does: the long side to 4 x `view.size`, then to a square."""

    view: View

    def __call__(self, frame: Frame) -> np.ndarray:
        image, size = self.view.arrange(frame), self.view.size
        short = max(4 * size * min(image.size) // max(image.size), 1)
        short += short % 2
        large = (4 * size, short) if image.width >= image.height else (short, 4 * size)
        lanczos = Image.Resampling.LANCZOS
        return np.array(image.resize(large, lanczos).resize((size, size), lanczos))
