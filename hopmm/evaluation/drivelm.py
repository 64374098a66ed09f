"""The score of DriveLM's challenge, by the rule of its official script."""

import re
from collections.abc import Sequence
from dataclasses import replace
from math import isnan
from typing import NamedTuple

import numpy as np

from hopmm.errors import UserError
from hopmm.evaluation.answers import Answers
from hopmm.evaluation.llm_judge import PASS_MARK, LLMJudge
from hopmm.evaluation.measure import Measure, Measurement, Verdicts
from hopmm.readers import Record
from hopmm.readers.drivelm import ScoreTag, is_opening_question, score_tags

Point = tuple[float, float]

_MATCH_DISTANCE = 16  # in pixels, by the L1 norm
_EPSILON = 1e-8


class PointMatch(NamedTuple):
    matched: list[Point]
    """The reference points that a predicted point matched."""
    f1: float


def require_drivelm_tags(records: Sequence[Record]) -> None:
    for record in records:
        if not score_tags(record):
            raise UserError(
                f'{record.origin}: drivelm needs each question\'s "tag", a list of 0, 1, 2 or 3, '
                "as in the challenge's test_eval.json; or name other metrics"
            )


def match_points(answer: str, reference: str) -> PointMatch:
    """Greedily matches each predicted point to the nearest unused reference point within range."""
    predicted, unused, matched = _points_in(answer), _points_in(reference), []
    for x, y in predicted:
        distances = [abs(x - true_x) + abs(y - true_y) for true_x, true_y in unused]
        if distances and min(distances) < _MATCH_DISTANCE:
            matched.append(unused.pop(distances.index(min(distances))))
    precision = len(matched) / (len(predicted) + _EPSILON)
    recall = len(matched) / (len(matched) + len(unused) + _EPSILON)
    return PointMatch(matched, 2 * precision * recall / (precision + recall + _EPSILON))


def measure_drivelm(answers: Answers, judge: LLMJudge | None) -> Measurement:
    """The final score and its four parts. Without a judge, only the parts that need none."""
    counted = _passes_gate(answers)
    tags = [
        score_tags(r) if passes else () for r, passes in zip(answers.records, counted, strict=True)
    ]
    rows = {tag: [row for row, own in enumerate(tags) if tag in own] for tag in ScoreTag}
    texts, references = answers.texts, answers.references

    exact = {row: texts[row] in references[row] for row in rows[ScoreTag.ACCURACY]}
    accuracy = Measure.share(list(exact.values())).on_rows(list(exact))
    f1s = {row: match_points(texts[row], references[row][0]).f1 for row in rows[ScoreTag.MATCH]}
    f1 = _mean_over(f1s)
    descriptions = answers.select(rows[ScoreTag.LANGUAGE])
    captions = _caption_measures(descriptions, rows[ScoreTag.LANGUAGE])
    language = Measure.combined(_language_score, *captions.values())

    marks: dict[int, float] = {}
    if judge is None:
        result = Measurement(
            {'drivelm_accuracy': accuracy, 'drivelm_language': language, 'drivelm_f1': f1},
            [
                'drivelm: no final score without a judge, so give --judge-url and --judge-model; '
                'drivelm_f1 is the half of the match part that needs none'
            ],
        )
    else:
        judged_rows = sorted({*rows[ScoreTag.JUDGE], *rows[ScoreTag.MATCH]})
        judged = answers.select(judged_rows)
        given = judge.mark(judged.records, judged.given, with_question=False)
        marks = dict(zip(judged_rows, given.values, strict=True))
        note = "drivelm: the judge's prompt is hopmm's own, so the leaderboard's marks will differ"
        measures = _with_final_score(accuracy, language, f1, marks, rows)
        result = Measurement(measures, [given.note, note], details=given.details)

    scores = {name: m.raw_score(range(len(texts))) for name, m in {**captions, 'f1': f1}.items()}
    raw = {name: None if isnan(score) else score for name, score in scores.items()}
    sizes = {tag.name.lower(): len(members) for tag, members in rows.items()}
    result.details['drivelm'] = {'left_out': counted.count(False), 'counted': sizes, 'raw': raw}
    result.notes += [
        *_notes_on_gate(answers.records, counted, sizes),
        *descriptions.notes_on_captions,
    ]
    result.verdicts = _verdicts(counted, exact, marks)
    # The challenge compares models whatever its gate leaves out, and that is counted above.
    result.measures = {n: replace(m, left_out=lambda rows: []) for n, m in result.measures.items()}
    return result


def _points_in(text: str) -> list[Point]:
    """Pairs up the decimal numbers in a text as points. An unpaired last number is dropped."""
    numbers = [float(number) for number in re.findall(r'(?<!\d)\d+\.\d+', text)]
    return list(zip(numbers[::2], numbers[1::2], strict=False))


def _passes_gate(answers: Answers) -> list[bool]:
    """Whether each question counts: the frame's first answer must locate all objects it names."""
    known = {
        _frame_of(record): match_points(text, record.references[0]).matched
        for record, text in zip(answers.records, answers.texts, strict=True)
        if is_opening_question(record)
    }
    return [
        is_opening_question(record)
        or all(point in known.get(_frame_of(record), ()) for point in _points_in(record.question))
        for record in answers.records
    ]


def _with_final_score(
    accuracy: Measure,
    language: Measure,
    f1: Measure,
    marks: dict[int, float],
    rows: dict[ScoreTag, list[int]],
) -> dict[str, Measure]:
    def mean_mark(tag: ScoreTag) -> Measure:
        return _mean_over({row: marks[row] / 100 for row in rows[tag]})

    judge = mean_mark(ScoreTag.JUDGE)
    match = Measure.combined(lambda f1, mark: (f1 + mark) / 2, f1, mean_mark(ScoreTag.MATCH))
    final = Measure.combined(
        lambda judge, *others: 0.4 * judge + 0.2 * sum(others), judge, language, match, accuracy
    )
    return {
        'drivelm': final,
        'drivelm_accuracy': accuracy,
        'drivelm_judge': judge,
        'drivelm_language': language,
        'drivelm_match': match,
    }


def _language_score(*scores: np.ndarray) -> np.ndarray:
    *bleus, rouge_l, cider = scores
    return (np.mean(bleus, axis=0) + rouge_l + cider / 10) / 3


def _caption_measures(descriptions: Answers, rows: Sequence[int]) -> dict[str, Measure]:
    captions = descriptions.captions
    measures = {f'bleu_{order}': captions.bleu(order) for order in (1, 2, 3, 4)}
    measures |= {'rouge_l': captions.rouge_l(), 'cider': captions.cider()}
    return {name: measure.on_rows(rows) for name, measure in measures.items()}


def _mean_over(values: dict[int, float]) -> Measure:
    return Measure.mean(list(values.values())).on_rows(list(values))


def _notes_on_gate(
    records: Sequence[Record], counted: list[bool], sizes: dict[str, int]
) -> list[str]:
    notes = [
        f'drivelm: {counted.count(False)} of {len(counted)} questions are left out, since they '
        "name an object that their frame's opening answer did not locate",
        'drivelm: its parts count ' + ', '.join(f'{n} for {part}' for part, n in sizes.items()),
    ]
    opened = {_frame_of(record) for record in records if is_opening_question(record)}
    if unopened := set(map(_frame_of, records)) - opened:
        notes.append(f'drivelm: {len(unopened)} frames lack their opening question, with id ..._0')
    if not all(sizes.values()):
        notes.append('drivelm: a part has no question, so there is no final score')
    return notes


def _verdicts(counted: list[bool], exact: dict[int, bool], marks: dict[int, float]) -> Verdicts:
    correct = {row: mark >= PASS_MARK for row, mark in marks.items()} | exact
    remarks = [
        'left out' if not passes else f'mark {marks[row]:g}' if row in marks else ''
        for row, passes in enumerate(counted)
    ]
    rule = "DriveLM's exact match" + f", or by a judge's mark under {PASS_MARK}" * bool(marks)
    return Verdicts(rule, list(map(correct.get, range(len(counted)))), remarks)


def _frame_of(record: Record) -> str:
    """A question's id is SCENE_FRAME_N."""
    return record.id.rpartition('_')[0]
