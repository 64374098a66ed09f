from dataclasses import replace

from hopmm.models.pretrained.modules import pretrained_parts
from hopmm.models.token_source import TokenSource
from hopmm.structures import Context, Features, Tokens, View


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


def tower_layouts(*prefixes: str) -> list[dict[str, str]]:
    """Lists the checkpoint layouts of a vision tower: under one of `prefixes`, or at the root."""
    return [{prefix: 'vision_model.'} for prefix in (*prefixes, 'vision_model.', '')]
