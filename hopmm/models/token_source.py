"""What encoders and hints have in common: a frozen half that is cached, then a trainable half."""

import json
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from hopmm.errors import UserError
from hopmm.findings.cells import file_cells_in
from hopmm.structures import Context, Features, Frame, Rendering, Sample, Tokens, View
from hopmm.structures.context import READABLE, select_columns
from hopmm.structures.transfer import to_device

FRAMES_AT_ONCE = 8
"""The most that one call of `extract` gets, which bounds a teacher's memory."""


class FeatureCache(Protocol):
    """Keeps one frame's frozen features for each key. It may forget any of them.

    A cache may also have `lookup`, as `MemoryFeatureCache` does, to spare workers needless resizes.
    """

    def get(self, key: Hashable) -> Features | None: ...

    def put(self, key: Hashable, features: Features) -> None: ...

    def clear(self) -> None: ...


class Extractor(nn.Module):
    """A part that declares what it reads, and whose `extract` is cached under that."""

    reads: Collection[str] = ('frames',)
    """The attributes of `Context` that it uses. Its features are cached under exactly these."""
    reads_columns: Collection[str] | None = None
    """Of `fields`, the only columns that it gets, and so the only ones in its cache key."""
    unused_by_extract: Collection[str] = ()
    """Arguments of its constructor that may change while its stored features stay valid."""

    def extract(self, context: Context) -> Features:
        """The frozen half, run without gradients and only for frames that are not yet cached.

        The frames of one call have one size. A row must not depend on the other rows. Rows from
        different calls are padded with zeros along their first axis, so a `mask` stays true.
        """
        return {}

    def renderings(self, view: View) -> Sequence[Rendering]:
        """The pictures that `extract` asks its context for, which loader workers then make ahead.

        Any other picture is made in the step. `context.images()` asks for `InView(view)`.

        Args:
            view: The encoder's.
        """
        return ()

    @property
    def has_frozen_half(self) -> bool:
        return type(self).extract is not Extractor.extract

    @property
    def example_fields(self) -> dict[str, Any]:
        """Columns with which it runs on made-up frames, as in an export's check."""
        return {}

    def declared_inputs(self, context: Context) -> Context:
        """The context, with only what this part has declared."""
        return context.only(self.reads, type(self).__name__, self.reads_columns)

    def check_declarations(self) -> None:
        name = type(self).__name__
        if isinstance(self.reads_columns, str):
            raise UserError(f'{name}.reads_columns must be a tuple: ({self.reads_columns!r},)')
        if not set(self.reads) <= set(READABLE):
            raise UserError(f'{name}.reads is {self.reads!r}; it must be a tuple from {READABLE}')


class TokenSource(Extractor):
    """Turns a `Context` into tokens, one row a frame.

    A constructor that has a `text_width` argument is told the LLM's width; a hint's may also ask
    for `visual_width`, the encoder's.
    """

    out_width: int
    """The width of its tokens."""
    aux_loss_weights: Mapping[str, float] = {}
    """The weight of each of its own losses. See `Tokens.losses`."""

    def forward(self, features: Features, context: Context) -> Tokens:
        """The trainable half. It must use each trainable parameter in every call."""
        raise NotImplementedError

    @property
    def cached_parts(self) -> Mapping[str, Extractor]:
        """The parts that make its features, each cached on its own. See `features_of`."""
        return {'': self} if self.has_frozen_half else {}

    def check_declarations(self) -> None:
        if not isinstance(getattr(self, 'out_width', None), int):
            name = type(self).__name__
            raise UserError(f'{name} must set `out_width` to the width of its tokens')
        super().check_declarations()


def features_of(extractor: str, features: Features) -> Features:
    """Those of one of a part's `cached_parts`, under the names that it gave them."""
    prefix = f'{extractor}.'
    return {k.removeprefix(prefix): v for k, v in features.items() if k.startswith(prefix)}


def columns_read_by(parts: Iterable[Extractor]) -> set[str] | None:
    """None if one of them may read any column."""
    declared = [part.reads_columns for part in parts if 'fields' in part.reads]
    return None if None in declared else {name for each in declared for name in each or ()}


def run_source(
    source: TokenSource, context: Context, encoder: TokenSource, cache: FeatureCache | None
) -> Tokens:
    """Runs both halves. `encoder` is the source that `context.visual` comes from."""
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


def frames_at_once(device: torch.device) -> int:
    # A batch's size changes the last bits of its rows, and a resumed run has other cache misses.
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
            wanted[context.frames[row].pixels.shape].append(row)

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


def cache_for(
    source: Extractor, encoder: TokenSource, cache: FeatureCache | None
) -> FeatureCache | None:
    """None for a part that reads a trainable encoder's tokens, which change with every step."""
    changes = 'visual' in source.reads and any(w.requires_grad for w in encoder.parameters())
    return None if changes else cache


class FeatureInputs(NamedTuple):
    """All that one part's frozen features depend on, beside the part itself."""

    reads: frozenset[str]
    columns: Collection[str] | None

    @classmethod
    def of(cls, source: Extractor, encoder: TokenSource) -> 'FeatureInputs':
        reads = frozenset(source.reads) - {'question_embeddings'}
        if 'visual' in reads:
            return cls(reads.union(encoder.reads), columns_read_by([source, encoder]))
        return cls(reads, source.reads_columns)

    def key(self, context: Context, row: int) -> tuple[Hashable, ...]:
        key: list[Hashable] = []
        if 'frames' in self.reads:
            key.append(frame_key(context.frames[row]))
        if 'clips' in self.reads:
            clip = context.clips[row]
            key.append((clip.position, *map(frame_key, clip.frames)))
        if self.reads & {'questions', 'question_embeddings'}:
            key.append(context.questions[row])
        if 'fields' in self.reads:
            key.append(fields_key(context.fields[row], self.columns))
        return tuple(key)


def clip_key(
    sample: Sample, reads: Collection[str], columns: Collection[str] | None = None
) -> Hashable:
    """Equal for two samples that give the same tokens to parts with these declarations."""
    question = sample.question if {'questions', 'question_embeddings'} & set(reads) else None
    fields = fields_key(sample.fields, columns) if 'fields' in reads else None
    return question, fields, *map(frame_key, sample.frames)


def fields_key(fields: Mapping, columns: Collection[str] | None) -> str:
    read = dict(select_columns(fields, columns))
    # The same text names other files in another table, and other entries for other images.
    files = [(cell.paths, cell.images) for value in read.values() for cell in file_cells_in(value)]
    return json.dumps([read, files] if files else read, sort_keys=True, default=_as_plain)


def frame_key(frame: Frame) -> Hashable:
    """It is an item of the cache key of each part that reads `frames`."""
    return frame.digest, frame.time, frame.camera


def _as_plain(value: object) -> object:
    # An array's repr leaves out its middle, and so would match other arrays.
    return value.tolist() if hasattr(value, 'tolist') else repr(value)


def _stack(rows: list[Tensor]) -> Tensor:
    return pad_sequence(rows, batch_first=True) if rows[0].ndim else torch.stack(rows)
