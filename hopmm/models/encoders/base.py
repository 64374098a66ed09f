from dataclasses import replace

from hopmm.models.pretrained.modules import pretrained_parts
from hopmm.models.token_source import TokenSource
from hopmm.structures import Context, Features, Tokens, View


class Encoder(TokenSource):
    """Gives the visual tokens P, and owns the view of a frame. Registered in `MODELS`.

    A frozen encoder sets `view` and `out_width`, and returns `patches` from `extract`.
    """

    view: View
    side_layers = 0
    """How many deeper layers `extract` returns as `side`. See `Tokens.side`."""

    def forward(self, features: Features, context: Context) -> Tokens:
        grids = [self.view.grid(frame) for frame in context.frames]
        # With one grid nothing is padding, and so tokens behind the patches count too.
        arrange = Tokens.dense if len(set(grids)) == 1 else Tokens.patches
        return replace(arrange(features['patches'], grids), side=features.get('side'))

    def describe(self) -> dict[str, str]:
        """What decides its features. A head that was trained on them suits no others."""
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
    """A vision tower lies under one of `prefixes`, or is the whole checkpoint."""
    return [{prefix: 'vision_model.'} for prefix in (*prefixes, 'vision_model.', '')]
