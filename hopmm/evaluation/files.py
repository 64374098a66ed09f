"""Scoring saved predictions. Only Lingo-Judge imports torch."""

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from hopmm.errors import UserError
from hopmm.evaluation import LLMJudge, Resampling, Scorecard, Scorer
from hopmm.evaluation.benchmarks import only_answered
from hopmm.evaluation.choices import needs_choices
from hopmm.evaluation.lingo_judge import LINGO_JUDGE
from hopmm.evaluation.predictions import count_cut, read_predictions
from hopmm.readers import RecordFile
from hopmm.rows.text import ASSUMED_ENCODING


def score_files(
    predictions: Sequence[str | os.PathLike],
    references: str | os.PathLike,
    metrics: Sequence[str] | None = None,
    resampling: Resampling | None = None,
    judge: str = LINGO_JUDGE,
    allow_missing: bool = False,
    predictions_encoding: str | None = None,
    llm_judge: LLMJudge | None = None,
    shared_ids: bool = False,
    **reading: Any,
) -> list[Scorecard]:
    """A card for each file of predictions.

    Args:
        metrics, resampling, judge, llm_judge: See `Scorer`.
        allow_missing: Counts a missing answer as wrong, where it would be an error.
        shared_ids: Scores only the ids that the references and every file have.
        reading: For the references' `RecordFile`.
    """
    if allow_missing and shared_ids:
        raise UserError('--allow-missing counts missing ids and --shared-ids drops them; give one')
    file = RecordFile(references, **reading)
    file.source.is_for_scoring = True
    records = list(file.records(needs_files=False))
    read = partial(read_predictions, table=Path(references).stem, encoding=predictions_encoding)
    total = len(records)
    for path in predictions if shared_ids else ():
        given = read(Path(path), records, allow_missing=True, allow_unknown=True).answers
        answered = {r.id for r, answer in zip(records, given, strict=True) if answer is not None}
        if not (records := only_answered(records, answered)):
            raise UserError(f'{path} shares no id with {references} and any other predictions')
    read = partial(read, needs_probabilities=needs_choices(metrics), allow_unknown=shared_ids)
    files = [read(Path(path), records, allow_missing) for path in predictions]
    scorer, cards = Scorer(records, metrics, resampling, judge, llm_judge), []
    all_have_choices = all(any(each.probabilities) for each in files)  # or their metrics differ
    for answers, finish_reasons, notes, probabilities in files:
        cards.append(scorer(answers, probabilities if all_have_choices else ()))
        cards[-1].notes += notes
        cards[-1].cut_answers = count_cut(finish_reasons)
        if shared_ids:
            cards[-1].details['shared_ids'] = len(records)
            cards[-1].notes.append(
                f"only the {len(records)} shared ids are scored, of the references' {total}"
            )
        if file.source.notes[ASSUMED_ENCODING]:
            cards[-1].notes.append(f'{references}: a {ASSUMED_ENCODING} with --encoding')
    return cards
