from hopmm.models.token_source import TokenSource
from hopmm.structures import Context, Features, Tokens, View


class Encoder(TokenSource):
    """Gives the visual tokens P, and owns the view of a frame. Registered in `MODELS`.

    A frozen encoder sets `view` and `out_width`, and returns `patches` from `extract`.
    """

    view: View

    def forward(self, features: Features, context: Context) -> Tokens:
        grids = [self.view.grid(frame) for frame in context.frames]
        return Tokens.dense(features['patches'], grids)


def tower_layouts(*prefixes: str) -> list[dict[str, str]]:
    """A vision tower lies under one of `prefixes`, or is the whole checkpoint."""
    return [{prefix: 'vision_model.'} for prefix in (*prefixes, 'vision_model.', '')]
