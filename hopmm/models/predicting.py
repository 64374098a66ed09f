"""Answers a batch in which only some questions have choices. See `HoP.forward`."""

from collections.abc import Collection, Sequence
from typing import Any

from hopmm.models.llms.choices import choose, progress_of
from hopmm.structures import Listener, Prediction, PreparedBatch


def predict(
    model: Any,
    batch: PreparedBatch,
    length: int,
    without_hints: Collection[str],
    **decoding: Listener,
) -> list[Prediction]:
    """Generates the free answers, and scores the choices of the other samples."""
    open_rows = [index for index, sample in enumerate(batch) if not sample.choices]
    choice_rows = [index for index, sample in enumerate(batch) if sample.choices]
    generated: Sequence[Prediction] = ()
    chosen: Sequence[Prediction] = ()
    listener = decoding.get('listener')
    if asked := batch.select(batch[index] for index in open_rows):
        if listener:
            decoding['listener'] = lambda row, progress: listener(open_rows[row], progress)
        visual = model.embed_frames(asked, without_hints)
        generated = model.llm.generate(asked, visual, length, **decoding)
    if asked := batch.select(batch[index] for index in choice_rows):
        visual = model.embed_frames(asked, without_hints)
        chosen = list(map(choose, asked, model.llm.score_choices(asked, visual)))
        if listener:
            prompts = model.llm.full_prompts(asked, visual, with_answer=False)
            for index, choice, prompt in zip(choice_rows, chosen, prompts, strict=True):
                listener(index, progress_of(model.llm, batch[index], choice, len(prompt.ids)))
    next_generated, next_chosen = iter(generated), iter(chosen)
    return [next(next_chosen if sample.choices else next_generated) for sample in batch]
