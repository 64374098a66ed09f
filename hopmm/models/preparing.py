"""Makes a `PreparedBatch` without the model, in a dataloader worker or a thread."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any, NamedTuple

import torch

from hopmm.models.feature_cache import FeatureCache, FeatureInputs, MemoryFeatureCache, cache_for
from hopmm.models.llms.prompt import TextEncoder
from hopmm.models.token_source import TokenSource
from hopmm.structures import Context, Frame, PreparedBatch, Rendering, Sample, View
from hopmm.structures.batch import TokenIds
from hopmm.structures.context import inputs_of
from hopmm.structures.view import Pictures


class PictureNeed(NamedTuple):
    """The renderings that one part needs of each frame whose features are not cached."""

    renderings: Sequence[int]
    """Indices into `Preparer.renderings`."""
    inputs: FeatureInputs
    is_cached: Callable[[tuple], bool] | None
    per_clip: bool


def picture_needs(
    sources: Sequence[TokenSource], cache: FeatureCache | None, is_autocast: bool
) -> tuple[list[Rendering], list[PictureNeed]]:
    """Returns the distinct renderings, and which part needs which. `sources[0]` is the encoder."""
    encoder: Any = sources[0]
    renderings: list[Rendering] = []
    needs = []
    for source in sources:
        for part in source.cached_parts.values() or [source]:
            if own := part.renderings(encoder.view):
                renderings += [each for each in own if each not in renderings]
                held_in: Any = cache_for(part, encoder, cache) if source.cached_parts else None
                is_indexed = isinstance(held_in, MemoryFeatureCache)
                need = PictureNeed(
                    list(map(renderings.index, own)),
                    FeatureInputs.of(part, encoder),
                    is_cached=held_in.lookup(part, is_autocast) if is_indexed else None,
                    per_clip=getattr(source, 'per_clip', False),
                )
                needs.append(need)
    return renderings, needs


@dataclass(frozen=True)
class Preparer:
    """Hashes frames, resizes them and tokenizes prompts on the CPU. `HoP.preparer` makes one."""

    view: View
    clip_key: Callable[[Sample], Hashable]
    renderings: Sequence[Rendering]
    needs: Sequence[PictureNeed]
    prompts: TextEncoder | None
    """None for an LLM with its own tokenization, which then runs in the forward pass."""

    def __call__(
        self, samples: Sequence[Sample], with_answers: bool = False, map: Callable = map
    ) -> PreparedBatch:
        """Prepares one batch.

        Args:
            samples: The batch's samples.
            with_answers: Whether to tokenize the answers too, as training needs.
            map: A thread pool's `map`, to hash and resize the frames in parallel.

        Returns:
            The batch, for `HoP.forward`.
        """
        frames = dict.fromkeys(frame for sample in samples for frame in sample.frames)
        list(map(attrgetter('digest'), frames))  # each frame caches its digest
        token_ids = [self._tokenize(sample, with_answers) for sample in samples]
        batch = PreparedBatch(list(samples), token_ids, self.clip_key)
        wanted = {Pictures.key_of(*pair): pair for pair in self._wanted(batch)}
        made = map(lambda pair: self.renderings[pair[1]](pair[0]), wanted.values())
        return replace(
            batch, pictures=Pictures(self.renderings, dict(zip(wanted, made, strict=True)))
        )

    def _tokenize(self, sample: Sample, with_answer: bool) -> TokenIds:
        if self.prompts is None or (with_answer and not sample.references):
            return TokenIds()
        question = self.prompts.tokenize(sample.question)
        return TokenIds(self.prompts.encode(sample, with_answer), question)

    def _wanted(self, batch: PreparedBatch) -> Iterator[tuple[Frame, int]]:
        clips, _ = batch.distinct()
        context = Context(self.view, torch.device('cpu'), inputs_of(clips, self.view))
        lasts = [rows[-1] for rows in context.rows_by_clip()]
        for need in self.needs:
            for row in lasts if need.per_clip else range(len(context.frames)):
                if need.is_cached is None or not need.is_cached(need.inputs.key(context, row)):
                    yield from ((context.frames[row], each) for each in need.renderings)
