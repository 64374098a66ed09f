"""Scoring saved predictions. Only Lingo-Judge imports torch."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hopmm.errors import UserError
from hopmm.evaluation import Resampling, Scorecard, Scorer
from hopmm.evaluation.choices import CHOICE_METRICS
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
    **reading: Any,
) -> list[Scorecard]:
    """A card for each file of predictions. `reading` goes to the references' `RecordFile`."""
    file = RecordFile(references, **reading)
    records = list(file.records(needs_files=False))
    table = Path(references).stem
    files = [
        read_predictions(Path(path), records, allow_missing, table, predictions_encoding)
        for path in predictions
    ]
    scorer, cards = Scorer(records, metrics, resampling, judge), []
    # Cards that are to be compared need the same metrics.
    scores_choices = metrics or all(any(each.probabilities) for each in files)
    for path, (answers, finish_reasons, notes, probabilities) in zip(
        predictions, files, strict=True
    ):
        if not any(probabilities) and set(scorer.metrics) & set(CHOICE_METRICS):
            raise UserError(f'{path} has no "probabilities", which auroc and ece need')
        cards.append(scorer(answers, probabilities if scores_choices else ()))
        cards[-1].notes += notes
        cards[-1].cut_answers = count_cut(finish_reasons)
        if file.source.notes[ASSUMED_ENCODING]:
            cards[-1].notes.append(f'{references}: a {ASSUMED_ENCODING} with --encoding')
    return cards
