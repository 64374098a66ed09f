"""Scoring saved predictions. Only Lingo-Judge imports torch."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hopmm.evaluation import Resampling, Scorecard, Scorer
from hopmm.evaluation.lingo_judge import LINGO_JUDGE
from hopmm.evaluation.predictions import count_cut, read_predictions
from hopmm.readers import read_records


def score_files(
    predictions: Sequence[str | os.PathLike],
    references: str | os.PathLike,
    metrics: Sequence[str] | None = None,
    resampling: Resampling | None = None,
    judge: str = LINGO_JUDGE,
    allow_missing: bool = False,
    **reading: Any,
) -> list[Scorecard]:
    """A card for each file of predictions. `reading` goes to the references' `RecordFile`."""
    records = read_records(references, needs_files=False, **reading)
    table = Path(references).stem
    files = [read_predictions(Path(path), records, allow_missing, table) for path in predictions]
    scorer, cards = Scorer(records, metrics, resampling, judge), []
    for answers, finish_reasons, notes in files:
        cards.append(scorer(answers))
        cards[-1].notes += notes
        cards[-1].cut_answers = count_cut(finish_reasons)
    return cards
