"""Makes a `PreparedBatch` without the model, so that it can run in a worker or a thread."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any, NamedTuple

import torch

from hopmm.models.llms.prompt import TextEncoder
from hopmm.models.token_source import FeatureCache, FeatureInputs, TokenSource, cache_for
from hopmm.structures import Context, Frame, PreparedBatch, Rendering, Sample, View
from hopmm.structures.batch import TokenIds
from hopmm.structures.context import inputs_of
from hopmm.structures.renderings import Pictures


class PictureNeed(NamedTuple):
    """The pictures that one part wants, of each frame whose features it does not have."""

    renderings: Sequence[int]
    """Their indices among the preparer's."""
    inputs: FeatureInputs
    is_cached: Callable[[tuple], bool] | None
    per_clip: bool


def picture_needs(
    sources: Sequence[TokenSource], cache: FeatureCache | None, is_autocast: bool
) -> tuple[list[Rendering], list[PictureNeed]]:
    """The distinct renderings of the encoder, which comes first, and of the hints; and for whom."""
    encoder: Any = sources[0]
    renderings: list[Rendering] = []
    needs = []
    for source in sources:
        for part in source.cached_parts.values() or [source]:
            if own := part.renderings(encoder.view):
                renderings += [each for each in own if each not in renderings]
                held_in = cache_for(part, encoder, cache) if source.cached_parts else None
                lookup = getattr(held_in, 'lookup', None)
                need = PictureNeed(
                    list(map(renderings.index, own)),
                    FeatureInputs.of(part, encoder),
                    is_cached=lookup and lookup(part, is_autocast),
                    per_clip=getattr(source, 'per_clip', False),
                )
                needs.append(need)
    return renderings, needs


@dataclass(frozen=True)
class Preparer:
    """Does the CPU's share of a step: digests, token ids and pictures. From `HoP.preparer`."""

    view: View
    clip_key: Callable[[Sample], Hashable]
    renderings: Sequence[Rendering]
    needs: Sequence[PictureNeed]
    prompts: TextEncoder | None
    """None for an LLM that tokenizes in its own way, which it then does in the step."""

    def __call__(
        self, samples: Sequence[Sample], with_answers: bool = False, map: Callable = map
    ) -> PreparedBatch:
        """
        Args:
            with_answers: Whether the batch is for training.
            map: A thread pool's, to hash and resize the frames side by side.
        """
        frames = dict.fromkeys(frame for sample in samples for frame in sample.frames)
        list(map(attrgetter('digest'), frames))  # each frame keeps its own
        token_ids = [self._tokenize(sample, with_answers) for sample in samples]
        batch = PreparedBatch(list(samples), token_ids, self.clip_key)
        wanted = {(frame.digest, index): frame for frame, index in self._wanted(batch)}
        made = map(lambda key: self.renderings[key[1]](wanted[key]), wanted)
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
        context = Context(self.view, torch.device('cpu'), inputs_of(clips))
        for need in self.needs:
            for row in clips.layout.last_frames if need.per_clip else range(len(context.frames)):
                if need.is_cached is None or not need.is_cached(need.inputs.key(context, row)):
                    yield from ((context.frames[row], each) for each in need.renderings)
