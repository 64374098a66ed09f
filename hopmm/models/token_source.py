"""The base classes of encoders and hints: a frozen, cached `extract` and a trainable `forward`."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from hopmm.errors import UserError
from hopmm.models.feature_cache import FeatureCache, FeatureInputs, cache_for
from hopmm.structures import Context, Features, Rendering, Tokens, View
from hopmm.structures.context import READABLE
from hopmm.structures.tokens import to_device

FRAMES_AT_ONCE = 8
"""The most frames that one call of `extract` gets, which bounds a teacher's memory."""


class Extractor(nn.Module):
    """The base class of parts with a frozen, cached step: encoders, hints and finding sources.

    A part declares its inputs in `reads`, and the results of `extract` are cached under those
    inputs.
    """

    reads: Collection[str] = ('frames',)
    """The inputs of `Context` that the part uses, which also make up its cache key.

    Choose from `frames`, `clips`, `visual`, `questions`, `question_embeddings` and `fields`.
    """
    reads_columns: Collection[str] | None = None
    """The columns of `fields` that the part gets and that enter its cache key. None means all."""
    unused_by_extract: Collection[str] = ()
    """Constructor arguments that do not affect `extract`, so changing them keeps the disk cache."""

    def extract(self, context: Context) -> Features:
        """Computes frozen features, without gradients and only for frames that are not cached.

        Override it for costly work that uses no trainable parameter. All frames of one call have
        the same size, and a frame's features must not depend on the other frames. Features may
        differ in length between calls: they are then padded with zeros along the axis after the
        frames', so a bool mask among them is False for the padding.

        Args:
            context: The inputs that `reads` declares, except `question_embeddings`.

        Returns:
            Named tensors, each `(F, ...)` for the context's F frames.
        """
        return {}

    def renderings(self, view: View) -> Sequence[Rendering]:
        """Declares the resized frames that `extract` uses, so that dataloader workers make them.

        This is optional: any other rendering runs in the forward pass. `context.images()` uses
        `InView(view)`.

        Args:
            view: The encoder's view.

        Returns:
            The renderings that `extract` asks its context for.
        """
        return ()

    @property
    def has_frozen_half(self) -> bool:
        """Whether the class overrides `extract`."""
        return type(self).extract is not Extractor.extract

    @property
    def example_fields(self) -> dict[str, Any]:
        """Example values for the columns that the part needs, for runs on synthetic frames.

        An export's check is one such run.
        """
        return {}

    def declared_inputs(self, context: Context) -> Context:
        """Restricts a context to the inputs and columns that this part declares."""
        return context.only(self.reads, type(self).__name__, self.reads_columns)

    def check_training(self, encoder: Any) -> None:
        """Raises `UserError` if `extract` cannot serve a model that trains with this encoder."""

    def check_declarations(self) -> None:
        """Raises `UserError` if an attribute such as `reads` is malformed."""
        name = type(self).__name__
        if isinstance(self.reads_columns, str):
            raise UserError(f'{name}.reads_columns must be a tuple: ({self.reads_columns!r},)')
        if not set(self.reads) <= set(READABLE):
            raise UserError(f'{name}.reads is {self.reads!r}; it must be a tuple from {READABLE}')


class TokenSource(Extractor):
    """The base class of encoders and hints, which turn a `Context` into tokens for each frame.

    The work has two steps. `extract` is frozen, optional and cached. `forward` is trainable, and
    runs in every pass. Subclass `Encoder`, `Hint` or `WordHint` rather than this class.

    A constructor gets the injected arguments that it names: `text_width`, the width of the LLM's
    embeddings, and for a hint also `visual_width`, the width of the encoder's tokens.

    Examples:
        >>> import torch
        >>> from hopmm.models.token_source import TokenSource
        >>> from hopmm.structures import Context, Frame, Tokens, View
        >>> class MeanColour(TokenSource):
        ...     def __init__(self, width=16):
        ...         super().__init__()
        ...         self.embed = torch.nn.Linear(3, width)
        ...         self.out_width = width
        ...
        ...     def extract(self, context):
        ...         return {'colour': context.images().mean(dim=(2, 3))}  # (F, 3)
        ...
        ...     def forward(self, features, context):
        ...         return Tokens.dense(self.embed(features['colour'])[:, None])  # (F, 1, D)
        >>> context = Context(View('pad', 64, 8), torch.device('cpu'), {'frames': [Frame.blank()]})
        >>> part = MeanColour()
        >>> part(part.extract(context), context).values.shape
        torch.Size([1, 1, 16])
    """

    out_width: int
    """The width of the tokens that `forward` returns. Every subclass must set it."""
    aux_loss_weights: Mapping[str, float] = {}
    """The weight of each auxiliary loss, by name. `forward` returns these in `Tokens.losses`."""

    def forward(self, features: Features, context: Context) -> Tokens:
        """Turns the frozen features into tokens. This is the trainable step.

        Every call must use every trainable parameter, or training on several GPUs hangs.

        Args:
            features: What `extract` returned, with one row for each frame. Empty if there is no
                `extract`.
            context: The inputs that `reads` declares.

        Returns:
            Tokens of shape `(F, T, out_width)` for the context's F frames.
        """
        raise NotImplementedError

    @property
    def cached_parts(self) -> Mapping[str, Extractor]:
        """The extractors of this part's features by name, each cached separately.

        By default that is the part itself, if it has an `extract`. See `features_of`.
        """
        return {'': self} if self.has_frozen_half else {}

    def check_declarations(self) -> None:
        if not isinstance(getattr(self, 'out_width', None), int):
            name = type(self).__name__
            raise UserError(f'{name} must set `out_width` to the width of its tokens')
        super().check_declarations()


def features_of(extractor: str, features: Features) -> Features:
    """Selects the features of one of `cached_parts`, and strips its name from their keys."""
    prefix = f'{extractor}.'
    return {k.removeprefix(prefix): v for k, v in features.items() if k.startswith(prefix)}


def run_source(
    source: TokenSource, context: Context, encoder: TokenSource, cache: FeatureCache | None
) -> Tokens:
    """Runs `extract` through the cache, then `forward`. `encoder` produced `context.visual`."""
    name = type(source).__name__
    features = {
        f'{prefix}.{key}' if prefix else key: tensor
        for prefix, extractor in source.cached_parts.items()
        for key, tensor in _frozen_features(extractor, context, encoder, cache).items()
    }
    tokens = source(features, source.declared_inputs(context))
    rows = len(context.frames)
    if not isinstance(tokens, Tokens):
        raise UserError(f'{name}.forward must return Tokens, such as Tokens.dense(values)')
    if tokens.values.shape != (rows, tokens.mask.shape[-1], source.out_width):
        raise UserError(
            f'{name} gave tokens of shape {tuple(tokens.values.shape)}, not (frames, tokens, '
            f'out_width) = ({rows}, {tokens.mask.shape[-1]}, {source.out_width})'
        )
    return tokens


def run_by_size(
    hint: TokenSource, context: Context, encoder: TokenSource, cache: FeatureCache | None
) -> Tokens:
    """Runs a hint on the clips of each size apart, so that `context.images()` can stack them."""
    shapes = list(map(context.view.shape, context.frames))
    runs = groupby(context.rows_by_clip(), lambda rows: {shapes[row] for row in rows})
    groups = [[row for rows in clips for row in rows] for _, clips in runs]
    if len(groups) == 1:
        return run_source(hint, context, encoder, cache)
    return Tokens.stack([run_source(hint, context.take(rows), encoder, cache) for rows in groups])


def frames_at_once(device: torch.device) -> int:
    # The batch size changes rounding, and a resumed run batches its cache misses differently.
    # Extracting one frame at a time keeps such a run reproducible.
    one_by_one = device.type == 'cpu' or torch.are_deterministic_algorithms_enabled()
    return 1 if one_by_one else FRAMES_AT_ONCE


def _frozen_features(
    source: Extractor, context: Context, encoder: TokenSource, cache: FeatureCache | None
) -> Features:
    readable = set(source.reads) - {'question_embeddings'}
    inputs, cache = FeatureInputs.of(source, encoder), cache_for(source, encoder, cache)
    precision = torch.is_autocast_enabled(context.device.type)
    keys = [(source, precision, *inputs.key(context, row)) for row in range(len(context.frames))]

    found: dict[Hashable, Features] = {}
    wanted: dict[Hashable, list[int]] = defaultdict(list)  # rows to extract, by frame size
    for key, row in {key: row for row, key in enumerate(keys)}.items():
        if cache is not None and (hit := cache.get(key)) is not None:
            found[key] = hit
        else:
            frame = context.frames[row]
            wanted[frame.pixels.shape, context.view.shape(frame)].append(row)

    size = frames_at_once(context.device)
    for rows in (
        alike[i : i + size] for alike in wanted.values() for i in range(0, len(alike), size)
    ):
        reader = f'{type(source).__name__}.extract'
        with torch.no_grad():
            batch = source.extract(context.only(readable, reader, source.reads_columns).take(rows))
        if wrong := [name for name, tensor in batch.items() if tensor.shape[:1] != (len(rows),)]:
            raise UserError(f'{reader} must give one row for each frame, and {wrong[0]!r} does not')
        for index, row in enumerate(rows):
            found[keys[row]] = {name: tensor[index] for name, tensor in batch.items()}
            if cache is not None:
                cache.put(keys[row], found[keys[row]])

    return {
        name: _stack([to_device(found[key][name], context.device) for key in keys])
        for name in found[keys[0]]
    }


def _stack(rows: list[Tensor]) -> Tensor:
    return pad_sequence(rows, batch_first=True) if rows[0].ndim else torch.stack(rows)
