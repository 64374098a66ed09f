from hopmm.models.token_source import TokenSource


class Hint(TokenSource):
    """Extra tokens for each frame, which the fusion mixes into P. Registered in `HINTS`.

    Set `reads` and `out_width`, and write `forward`. Put costly frozen work in `extract`, and it is
    cached. The fusion projects the tokens to P's width. See projects/example_hint.
    """
