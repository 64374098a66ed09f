"""Scoring saved predictions. Only Lingo-Judge imports torch."""

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from hopmm.errors import UserError
from hopmm.evaluation.benchmarks import is_benchmark, only_answered
from hopmm.evaluation.bootstrap import Resampling
from hopmm.evaluation.choices import needs_choices
from hopmm.evaluation.lingo_judge import LINGO_JUDGE
from hopmm.evaluation.llm_judge import LLMJudge
from hopmm.evaluation.predictions import count_cut, read_predictions
from hopmm.evaluation.scoring import Scorecard, Scorer
from hopmm.readers import RecordFile
from hopmm.readers.formats import UNCHECKED
from hopmm.readers.leakage import find_leak, read_hashes, refusal_of
from hopmm.readers.rows.text import GUESSED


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
    allow_leakage: bool = False,
    **reading: Any,
) -> list[Scorecard]:
    """Scores saved predictions against a file of references, as `hopmm score` does.

    Args:
        predictions: The files of predictions. Each row has an `id` and an `answer`.
        references: The file with the correct answers, in any format that `RecordFile` reads. Its
            images and videos are not needed.
        metrics: The names of the metrics. See `Scorer` for the defaults.
        resampling: The unit that the confidence intervals resample. See `Resampling`.
        judge: The Hugging Face name or the folder of Lingo-Judge.
        allow_missing: If true, a missing answer counts as wrong. Otherwise it is an error.
        predictions_encoding: The text encoding of the predictions. By default it is detected.
        llm_judge: The LLM that marks the answers for the metrics `llm_judge` and `drivelm`.
        shared_ids: If true, only the ids that the references and all the predictions have are
            scored. It cannot be combined with `allow_missing`.
        allow_leakage: Whether to score an output of `hopmm label` on rows that its checkpoint was
            trained on.
        **reading: Arguments of `RecordFile` for the references, such as `format` and `split`.

    Returns:
        A `Scorecard` for each file of predictions. All cover the same questions, so they can be
            compared with `Scorecard.minus`.

    Examples:
        >>> from pathlib import Path
        >>> from hopmm.evaluation.files import score_files
        >>> _ = Path('references.csv').write_text('id,question,answer\\na,Go?,Yes.\\nb,Turn?,No.')
        >>> _ = Path('predictions.csv').write_text('id,answer\\na,yes\\nb,yes')
        >>> (card,) = score_files(['predictions.csv'], 'references.csv')
        >>> card.metrics['accuracy'].value
        50.0
    """
    if allow_missing and shared_ids:
        raise UserError('--allow-missing counts missing ids and --shared-ids drops them; give one')
    file = RecordFile(references, **reading)
    file.is_for_scoring = True
    records = list(file.records(needs_files=False))
    read = partial(read_predictions, table=Path(references).stem, encoding=predictions_encoding)
    read = partial(read, ignored_ids=file.unchecked_ids, has_ids=file.has_ids)
    total = len(records)
    for path in predictions if shared_ids else ():
        given = read(Path(path), records, allow_missing=True, allow_unknown=True).answers
        answered = {r.id for r, answer in zip(records, given, strict=True) if answer is not None}
        if not (records := only_answered(records, answered)):
            raise UserError(f'{path} shares no id with {references} and any other predictions')
    read = partial(read, needs_probabilities=needs_choices(metrics), allow_unknown=shared_ids)
    files = [read(Path(path), records, allow_missing) for path in predictions]
    for labeller in () if allow_leakage else {name for each in files for name in each.labellers}:
        if leak := find_leak(records, read_hashes(labeller), not is_benchmark(records)):
            raise refusal_of(leak, labeller)
    scorer, cards = Scorer(records, metrics, resampling, judge, llm_judge), []
    all_have_choices = all(any(each.probabilities) for each in files)  # or their metrics differ
    for answers, finish_reasons, notes, probabilities, _ in files:
        cards.append(scorer(answers, probabilities if all_have_choices else ()))
        cards[-1].notes += notes
        cards[-1].cut_answers = count_cut(finish_reasons)
        if shared_ids:
            cards[-1].details['shared_ids'] = len(records)
            cards[-1].notes.append(
                f"only the {len(records)} shared ids are scored, of the references' {total}"
            )
        if unchecked := file.notes[UNCHECKED]:
            cards[-1].notes.append(f'{references}: {unchecked} {UNCHECKED}')
        guesses = (note for note in file.notes if note.endswith(GUESSED))
        cards[-1].notes += [f'{references}: a {note} with --encoding' for note in guesses]
    return cards
