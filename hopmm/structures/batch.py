"""A batch of samples whose CPU preprocessing is already done."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from hopmm.structures.sample import Prompt, Sample
from hopmm.structures.tokens import Tokens
from hopmm.structures.view import Pictures, Rendering, View


class TokenIds(NamedTuple):
    """One sample's token ids. A field that is None is tokenized later, if the model needs it."""

    prompt: Prompt | None = None
    question: list[int] | None = None


class BatchLayout(NamedTuple):
    """Maps the rows of `Tokens` to samples. Per-frame tokens have F rows, and per-clip ones C."""

    sample_of_frame: list[int]
    """`(F,)`: the index in the batch of each frame's sample."""
    clip_of_frame: list[int]
    """`(F,)`: the index of each frame's clip. A sample without frames has no clip."""
    last_frames: list[int]
    """`(C,)`: the row of each clip's last frame."""
    row_of_frame: list[int]
    """For each of the samples' own frames, its row. Frames that a base merges have the same."""

    @classmethod
    def of(cls, samples: Sequence[Sample], view: View) -> 'BatchLayout':
        positions = [list(view.rows_of(sample)) for sample in samples]
        counts = [len(own) for own in positions if own]
        merged = [b - a for own in positions for a, b in pairwise([-1, *own])]
        return cls(
            [index for index, own in enumerate(positions) for _ in own],
            [clip for clip, count in enumerate(counts) for _ in range(count)],
            [end - 1 for end in accumulate(counts)],
            [row for row, count in enumerate(merged) for _ in range(count)],
        )

    def by_frame(self, tokens: Tokens) -> Tokens:
        """Gives each frame a row again. The tokens of merged frames go to the last of them."""
        if len(self.row_of_frame) == len(self.sample_of_frame):
            return tokens
        lasts = {row: frame for frame, row in enumerate(self.row_of_frame)}
        return tokens.take(self.row_of_frame).only_rows(list(lasts.values()))


@dataclass(frozen=True, eq=False)
class PreparedBatch(Sequence[Sample]):
    """A sequence of samples, with their token ids and resized frames.

    `HoP.preparer` makes these, usually in a dataloader worker. The forward pass computes whatever a
    batch lacks, so preparing one changes the speed and never the result.
    """

    samples: Sequence[Sample]
    token_ids: Sequence[TokenIds]
    """Each sample's token ids."""
    clip_key: Callable[[Sample], Hashable]
    """Gives equal keys to samples that differ only in inputs that no part before the LLM reads."""
    pictures: Pictures = field(default_factory=Pictures)
    """The frames, already resized for the encoder and the hints."""

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: Any) -> Any:
        return self.samples[index]

    def distinct(self) -> tuple['PreparedBatch', list[int]]:
        """Removes the samples whose frames would get the same tokens as another sample's.

        Returns:
            A batch with one sample for each `clip_key`.
            For each frame of this batch, its row among the frames of that batch.
        """
        keys = list(map(self.clip_key, self.samples))
        chosen = dict(zip(keys, self.samples, strict=True))
        starts = accumulate((len(sample.frames) for sample in chosen.values()), initial=0)
        start_of = dict(zip(chosen, starts, strict=False))
        rows = [start_of[key] + n for key in keys for n in range(len(chosen[key].frames))]
        return self.select(chosen.values()), rows

    def select(self, samples: Iterable[Sample]) -> 'PreparedBatch':
        """Returns a batch of `samples` that reuses the token ids and pictures prepared here."""
        known = dict(zip(map(id, self.samples), self.token_ids, strict=True))
        samples = list(samples)
        token_ids = [known.get(id(sample), TokenIds()) for sample in samples]
        return replace(self, samples=samples, token_ids=token_ids)

    @classmethod
    def join(cls, batches: Sequence['PreparedBatch']) -> 'PreparedBatch':
        """Concatenates batches that the same `Preparer` made."""
        made = {key: picture for each in batches for key, picture in each.pictures.made.items()}
        return cls(
            [sample for batch in batches for sample in batch],
            [ids for batch in batches for ids in batch.token_ids],
            batches[0].clip_key,
            replace(batches[0].pictures, made=made),
        )

    def with_renderings(self, renderings: Sequence[Rendering]) -> 'PreparedBatch':
        """Attaches the renderings, which workers leave out because they may not be picklable."""
        return replace(self, pictures=replace(self.pictures, renderings=renderings))

    def pin_memory(self) -> 'PreparedBatch':
        """Pins the pictures, so that their copy to a GPU does not block. Frames are not copied."""
        return replace(self, pictures=self.pictures.pin_memory())
