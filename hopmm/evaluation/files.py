"""Scoring saved predictions. Only Lingo-Judge imports torch."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hopmm.evaluation import Resampling, Scorecard, Scorer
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
    **reading: Any,
) -> list[Scorecard]:
    """A card for each file of predictions. `reading` goes to the references' `RecordFile`."""
    file = RecordFile(references, **reading)
    file.source.is_for_scoring = True
    records = list(file.records(needs_files=False))
    table = Path(references).stem
    options = allow_missing, table, predictions_encoding, needs_choices(metrics)
    files = [read_predictions(Path(path), records, *options) for path in predictions]
    scorer, cards = Scorer(records, metrics, resampling, judge), []
    all_have_choices = all(any(each.probabilities) for each in files)  # or their metrics differ
    for answers, finish_reasons, notes, probabilities in files:
        cards.append(scorer(answers, probabilities if all_have_choices else ()))
        cards[-1].notes += notes
        cards[-1].cut_answers = count_cut(finish_reasons)
        if file.source.notes[ASSUMED_ENCODING]:
            cards[-1].notes.append(f'{references}: a {ASSUMED_ENCODING} with --encoding')
    return cards
