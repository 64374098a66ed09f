"""Vision encoders that can be combined with any adapter and LLM."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image
from torch import Tensor
from transformers import CLIPVisionConfig, CLIPVisionModel, SiglipVisionConfig, SiglipVisionModel
from transformers.image_utils import (
    IMAGENET_DEFAULT_MEAN,
    IMAGENET_DEFAULT_STD,
    OPENAI_CLIP_MEAN,
    OPENAI_CLIP_STD,
)

from hopmm.errors import UserError
from hopmm.models.pretrained.hub import LLAVA, SMOLVLM, read_architecture, read_config, reading
from hopmm.models.pretrained.modules import Backbone, pretrained_parts
from hopmm.models.pretrained.weights import VLM_PARTS, find_layout
from hopmm.models.token_source import TokenSource
from hopmm.models.towers import DINOv2Tower, ImageTower, MMPretrainTower
from hopmm.registry import MODELS
from hopmm.structures import Context, Features, Frame, InView, Rendering, Tokens, View
from hopmm.structures.tokens import flatten_maps
from hopmm.structures.view import standardize


class Encoder(TokenSource):
    """The base class of vision encoders, which give the visual tokens (P in the paper).

    A frozen encoder sets `view` and `out_width`, and returns `patches` of shape
    `(F, H * W, out_width)` from `extract`. A trainable one overrides `forward` too. Register the
    class in `MODELS`.

    Examples:
        >>> import torch
        >>> from hopmm.models import Encoder
        >>> from hopmm.structures import Context, Frame, View
        >>> class PatchColours(Encoder):
        ...     view, out_width = View('pad', size=64, patch_size=8), 3
        ...
        ...     def extract(self, context):
        ...         maps = torch.nn.functional.avg_pool2d(context.images(), 8)  # (F, 3, 8, 8)
        ...         return {'patches': maps.flatten(2).transpose(1, 2)}
        >>> encoder = PatchColours()
        >>> context = Context(encoder.view, torch.device('cpu'), {'frames': [Frame.blank()]})
        >>> tokens = encoder(encoder.extract(context), context)
        >>> tokens.values.shape, tokens.grids
        (torch.Size([1, 64, 3]), [(8, 8)])
    """

    view: View
    """How a frame is fitted to the encoder's input. Hints get it as `context.view`."""
    side_layers = 0
    """How many layers of DeepStack features `extract` returns as `side`. See `Tokens.side`."""

    def forward(self, features: Features, context: Context) -> Tokens:
        grids = [self.view.grid(frame) for frame in context.frames]
        # If all grids are equal there is no padding, so any tokens after the patches are real.
        arrange = Tokens.dense if len(set(grids)) == 1 else Tokens.patches
        return replace(arrange(features['patches'], grids), side=features.get('side'))

    def describe(self) -> dict[str, str]:
        """Returns what determines the features, to check that a trained head suits them."""
        parts = pretrained_parts(self).values()
        return {
            'type': type(self).__name__,
            'width': str(self.out_width),
            'layer': str(getattr(self, 'layer', 'last')),
            'view': ', '.join(f'{key} {value}' for key, value in vars(self.view).items()),
            'weights': ', '.join((part.fingerprint or 'random')[:16] for part in parts),
            'source': ', '.join(part.source or 'no file' for part in parts),
        }


def _tower_layouts(*prefixes: str) -> list[dict[str, str]]:
    """Lists the checkpoint layouts of a vision tower: under one of `prefixes`, or at the root."""
    return [{prefix: 'vision_model.'} for prefix in (*prefixes, 'vision_model.', '')]


_CLIP_LAYOUTS = _tower_layouts(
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
            CLIPVisionModel, config, source, _CLIP_LAYOUTS, ['position_ids'], others=VLM_PARTS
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


_SIGLIP_TYPES = ('siglip', 'idefics3', 'smolvlm')
_SIGLIP_LAYOUTS = _tower_layouts('model.vision_model.')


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
        settings = read_architecture(pretrained, architecture, 'vision_config', _SIGLIP_TYPES)
        settings.pop('model_type', None)  # SmolVLM's tower is SigLIP under another name
        config = SiglipVisionConfig(**{**settings, 'vision_use_head': False})
        self.tower = Backbone(
            SiglipVisionModel, config, pretrained, _SIGLIP_LAYOUTS, ['.head.'], others=VLM_PARTS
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


class TowerEncoder(Encoder):
    def __init__(self, tower: ImageTower, view: str) -> None:
        super().__init__()
        self.tower = tower
        self.view = View(view, tower.image_size, tower.patch_size)
        self.out_width = tower.width

    def renderings(self, view: View) -> Sequence[Rendering]:
        return [InView(view)]

    def extract(self, context: Context) -> Features:
        return {'patches': flatten_maps(self.tower.maps(context.images()))}


@MODELS.register_module()
class DINOv2Encoder(TowerEncoder):
    """DINOv2 as a frozen encoder, which gives the patch tokens of its last layer.

    Args:
        pretrained: A hub name or a local folder. None gives random weights, and needs
            `architecture`.
        architecture: A dict of the model's transformers config, or the name of a model that has
            that config. By default, the config of `pretrained`.
        image_size: The side of the input, in pixels. 336 gives 24 x 24 patches, as CLIP has.
        view: `pad` centres the frame on a square, and `stretch` fills the square.
    """

    def __init__(
        self,
        pretrained: str | None = 'facebook/dinov2-large',
        architecture: Mapping | str | None = None,
        image_size: int = 336,
        view: str = 'pad',
    ) -> None:
        super().__init__(DINOv2Tower(pretrained, architecture, image_size), view)


@MODELS.register_module()
class MMPretrainEncoder(TowerEncoder):
    """Any mmpretrain backbone as a frozen encoder, which gives its last feature map.

    Args:
        architecture: The backbone's config, such as `dict(type='ConvNeXt', arch='tiny')`.
        pretrained: The `.pth` file of the backbone, or of a model that contains it. None gives
            random weights.
        image_size: The side of the input, in pixels.
        mean: The channel means that the backbone was trained with, for RGB from 0 to 1.
        std: The standard deviations, on the same scale.
        view: `pad` centres the frame on a square, and `stretch` fills the square.
    """

    def __init__(
        self,
        architecture: Mapping,
        pretrained: str | None,
        image_size: int = 224,
        mean: Sequence[float] = IMAGENET_DEFAULT_MEAN,
        std: Sequence[float] = IMAGENET_DEFAULT_STD,
        view: str = 'pad',
    ) -> None:
        super().__init__(MMPretrainTower(architecture, pretrained, image_size, mean, std), view)


def _tower_source(pretrained: str) -> str:
    """Finds the tower's weights. An original LLaVA has none, and names the CLIP that has them."""
    named = getattr(read_config(pretrained), 'mm_vision_tower', None)
    with reading(pretrained):
        return named if named and not find_layout(pretrained, _CLIP_LAYOUTS[:2])[1] else pretrained
