"""Divides a rank's share of a step into the micro-batches that its passes run."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

from hopmm.datasets.samplers import by_clip_and_length, length_of
from hopmm.models.feature_cache import clip_key
from hopmm.structures import PreparedBatch, Sample
from hopmm.structures.sample import FRAME, Prompt


def micro_batches(
    model: Any, share: Sequence[Sample], max_samples: int, max_tokens: int | None
) -> list[list[Sample]]:
    """Fills micro-batches up to both limits. A sample that is too long for any runs alone.

    Tokens are counted as the LLM holds them: with padding, and with a shared prefix once.
    """
    clips = by_clip_and_length(
        share, lambda sample: clip_key(sample, ()), lambda s: length_of(len(s.frames), s)
    )
    ordered = [sample for clip in clips for sample in clip]
    if max_tokens is None:
        return [ordered[n : n + max_samples] for n in range(0, len(ordered), max_samples)]
    batch: PreparedBatch = model.as_batch(share).select(ordered)
    packs = getattr(model.llm, 'packs_questions', False)
    filled: list[list[Sample]] = []
    rows: dict[Hashable, int] = {}  # the length of each sequence in the last micro-batch
    for index, (sample, ids) in enumerate(zip(batch, batch.token_ids, strict=True)):
        prefix, suffix = _lengths(model, sample, ids.prompt or model.llm.encode(sample, True))
        row = batch.clip_key(sample) if packs and sample.frames else index
        rows[row] = rows.get(row, prefix) + suffix
        is_too_long = len(rows) * max(rows.values()) > max_tokens
        if not filled or is_too_long or len(filled[-1]) == max_samples:
            filled.append([])
            rows = {row: prefix + suffix}
        filled[-1].append(sample)
    return filled


def _lengths(model: Any, sample: Sample, prompt: Prompt) -> tuple[int, int]:
    """Counts the tokens up to the last frame's, and those after it, with the answer.

    No part may run here, since sharded ranks would fall out of step. So hints are left out, and
    without a `base` a frame counts as its patches.
    """
    patches = [0 if prompt.spans else math.prod(model.encoder.view.grid(f)) for f in sample.frames]
    ids = prompt.with_frames(patches).ids
    after = ids[::-1].index(FRAME) if sample.frames else len(ids)
    return len(ids) - after, after + len(prompt.answer)
