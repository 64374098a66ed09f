from hopmm.models.encoders import Encoder
from hopmm.models.token_source import TokenSource
from hopmm.structures import Context, Features, Finding, Region, Tokens


class Hint(TokenSource):
    """Extra tokens for each frame, which the fusion mixes into P. Registered in `HINTS`.

    Set `reads` and `out_width`, and write `forward`. Put costly frozen work in `extract`, and it is
    cached. The fusion projects the tokens to P's width. See projects/example_hint, and
    `WordHint` for a hint that needs no fusion.
    """

    per_clip = False
    """If True, its context and its tokens have one row for each clip: that of the last frame.

    The fusion gives those tokens to each of the clip's frames. Words follow the last frame only.
    """

    def check_encoder(self, encoder: Encoder) -> None:
        """Called once the weights are loaded. A hint that suits one encoder refuses others here."""

    def findings_by_frame(self, features: Features, context: Context) -> list[list[Finding]]:
        """For `hopmm explain`: what to draw on each frame. By default from `find_regions`."""
        given = next(iter(context.inputs.values()), ())  # a hint need not read the frames
        count = len(given.mask if isinstance(given, Tokens) else given)
        return [self.find_regions(context.take([row])) for row in range(count)]

    def find_regions(self, context: Context) -> list[Region]:
        """For `hopmm explain`: the boxes or masks behind its tokens, in the context's one frame."""
        return []
