"""The base classes of hints: as tokens to fuse, and in words."""

from dataclasses import replace

from hopmm.errors import UserError
from hopmm.models.encoders import Encoder
from hopmm.models.token_source import TokenSource
from hopmm.structures import Context, Features, Finding, Tokens


class Hint(TokenSource):
    """The base class of hints: extra tokens for each frame, which are fused with the visual tokens.

    Set `out_width`, list the inputs in `reads`, implement `forward`, and register the class in
    `HINTS`. Put costly frozen work in `extract`, whose results are cached. The fusion projects the
    tokens to the encoder's width. A constructor gets `visual_width` and `text_width` injected if it
    names them.

    `hopmm.testing.check_hint` tests a hint, and `projects/example_hint` is a tutorial. For a hint
    that is text and needs no fusion, subclass `WordHint`.

    Examples:
        >>> import torch
        >>> from hopmm.models import Hint
        >>> from hopmm.structures import Context, Tokens, View
        >>> class SpeedHint(Hint):
        ...     reads, reads_columns = ('fields',), ('speed',)
        ...
        ...     def __init__(self, visual_width):
        ...         super().__init__()
        ...         self.embed = torch.nn.Linear(1, visual_width)
        ...         self.out_width = visual_width
        ...
        ...     def forward(self, features, context):
        ...         speeds = [float(row.get('speed') or 0) for row in context.fields]
        ...         values = torch.tensor(speeds, device=context.device)[:, None, None]
        ...         return Tokens.dense(self.embed(values))  # (F, 1, D)
        >>> rows = [dict(speed=30), dict(speed=50)]
        >>> context = Context(View('pad', 64, 8), torch.device('cpu'), {'fields': rows})
        >>> SpeedHint(visual_width=16)({}, context).values.shape
        torch.Size([2, 1, 16])
    """

    per_clip = False
    """Whether the hint runs once for each clip, instead of once for each frame.

    Its context and its tokens then have one row for each clip, that of the last frame. Every frame
    of the clip is fused with those tokens. The text of a `WordHint` follows only the last frame.
    """

    def check_encoder(self, encoder: Encoder) -> None:
        """Raises `UserError` if the hint cannot work with this encoder. The default accepts any.

        Args:
            encoder: The model's encoder, with its weights loaded.
        """

    def find_regions(self, context: Context) -> list[Finding]:
        """Returns the boxes or masks that the hint's tokens stand for, for `hopmm explain`.

        Args:
            context: The inputs of a single frame.

        Returns:
            The frame's findings. By default, none.
        """
        return []


class WordHint(Hint):
    """The base class of hints in words: a text that follows each frame's tokens in the prompt.

    The text bypasses the fusion. The LLM already understands words, so there is no projection to
    learn. Set `out_width` to the injected `text_width`, implement `describe`, and register the
    class in `HINTS`.

    Examples:
        >>> import torch
        >>> from hopmm.models import WordHint
        >>> from hopmm.structures import Context, View
        >>> class SpeedWords(WordHint):
        ...     reads, reads_columns = ('fields',), ('speed',)
        ...     per_clip = True
        ...
        ...     def __init__(self, text_width):
        ...         super().__init__()
        ...         self.out_width = text_width
        ...
        ...     def describe(self, features, context):
        ...         return [f' Speed {row.get("speed", "unknown")}.' for row in context.fields]
        >>> rows = [dict(speed=30), {}]
        >>> context = Context(View('pad', 64, 8), torch.device('cpu'), {'fields': rows})
        >>> SpeedWords(text_width=48).describe({}, context)
        [' Speed 30.', ' Speed unknown.']
    """

    def describe(self, features: Features, context: Context) -> list[str]:
        """Writes the text for each frame.

        Args:
            features: What `extract` returned, with one row for each frame. Empty if there is no
                `extract`.
            context: The inputs that `reads` declares.

        Returns:
            One text for each frame, or for each clip with `per_clip`.
        """
        raise NotImplementedError

    def forward(self, features: Features, context: Context) -> Tokens:
        texts = self.describe(features, context)
        if isinstance(texts, str) or not all(isinstance(text, str) for text in texts):
            raise UserError(f'{type(self).__name__}.describe must give a list of one text a frame')
        return replace(context.embed_texts(texts), details=texts)
