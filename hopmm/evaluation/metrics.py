"""The metrics by name: hopmm's, and users' own from the registry `QA_METRICS`."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from hopmm.errors import UserError
from hopmm.evaluation.accuracy import token_f1
from hopmm.evaluation.answers import Answers
from hopmm.evaluation.captions import Captions, import_coco, require_meteor, require_spice
from hopmm.evaluation.choices import CHOICE_METRICS
from hopmm.evaluation.drivelm import measure_drivelm, require_drivelm_tags
from hopmm.evaluation.lingo_judge import MAX_TOKENS, LingoJudge
from hopmm.evaluation.llm_judge import PASS_MARK, LLMJudge
from hopmm.evaluation.measure import Measure, Measurement, Verdicts
from hopmm.readers import Record

Metric = Callable[[Answers], Measurement]

_CAPTION_METRICS: dict[str, Callable[[Captions], Measure]] = {
    **{f'bleu_{order}': partial(Captions.bleu, order=order) for order in (1, 2, 3, 4)},
    'meteor': Captions.meteor,
    'rouge_l': Captions.rouge_l,
    'cider': Captions.cider,
    'spice': Captions.spice,
}
METRIC_NAMES = (
    *('accuracy', 'token_f1', 'lingo_judge', *_CAPTION_METRICS, *CHOICE_METRICS),
    *('llm_judge', 'drivelm'),
)


def prepare_metric(
    name: str, records: Sequence[Record], lingo_judge: str, llm_judge: LLMJudge | None
) -> Metric:
    """Loads what the metric needs, and refuses one that cannot run."""
    if name == 'accuracy':
        return _measure_accuracy
    if name == 'token_f1':
        return _measure_token_f1
    if name == 'lingo_judge':
        return partial(_measure_with_lingo_judge, LingoJudge(lingo_judge))
    if name == 'llm_judge':
        if llm_judge is None:
            raise UserError(
                'llm_judge has no default endpoint; give --judge-url and --judge-model, '
                "or a QAMetric's judge_url and judge_model"
            )
        return partial(_measure_with_llm_judge, llm_judge)
    if name in CHOICE_METRICS:
        return partial(measure_choices, name)
    import_coco('bleu.bleu_scorer')
    if name == 'drivelm':
        require_drivelm_tags(records)
        return partial(measure_drivelm, judge=llm_judge)
    if name == 'meteor':
        require_meteor()
    if name == 'spice':
        require_spice()
    return partial(_measure_captions, name)


def measure_choices(name: str, answers: Answers) -> Measurement:
    if not any(answers.probabilities):
        raise UserError(f'{name} needs the probabilities of choices, and there are none')
    measure = CHOICE_METRICS[name](answers.probabilities, answers.records)
    return Measurement({name: measure}, answers.notes_on_choices)


def plugin_metrics(names: Sequence[str]) -> dict[str, Metric]:
    """Looks up the names that are not built in, and refuses any that no plugin has registered."""
    wanted = [name for name in names if name not in METRIC_NAMES]
    if not wanted and 'hopmm.registry' not in sys.modules:
        return {}  # nothing is registered, so scoring need not import mmengine and OpenCV
    from hopmm.config.plugins import import_installed_plugins, remedy_for_unknown_names
    from hopmm.registry import QA_METRICS

    registered = QA_METRICS.module_dict  # its `get` logs, and mmengine's logger imports torch
    faults = import_installed_plugins() if set(wanted) - registered.keys() else {}
    for name in names:
        if name in METRIC_NAMES and name in registered:
            raise UserError(f"a plugin registers the metric {name!r}, which is hopmm's; rename it")
        if name not in METRIC_NAMES and name not in registered:
            known = ', '.join([*METRIC_NAMES, *registered])
            remedy = remedy_for_unknown_names(faults, '--custom-imports or custom_imports')
            raise UserError(f'unknown metric {name!r}; the metrics are {known} ({remedy})')
    return {name: partial(_measure, name, registered[name]) for name in wanted}


def _measure_accuracy(answers: Answers) -> Measurement:
    return Measurement({'accuracy': Measure.share(answers.exact_matches)})


def _measure_token_f1(answers: Answers) -> Measurement:
    values = list(map(token_f1, answers.texts, answers.references))
    note = 'token_f1 counts shared words; an LLM can mark their meaning, with --judge-url'
    return Measurement({'token_f1': Measure.mean(values)}, [note])


def _measure_with_lingo_judge(judge: LingoJudge, answers: Answers) -> Measurement:
    questions = [record.question for record in answers.records]
    logits, cut = judge.logits(questions, answers.references, answers.texts)
    correct = answers.unless_missing([logit > 0 for logit in logits])
    inputs = sum(map(len, answers.references))
    return Measurement(
        {'lingo_judge': Measure.share(correct)},
        [f'lingo_judge: {cut} of {inputs} inputs were cut at {MAX_TOKENS} tokens'],
        Verdicts('Lingo-Judge', correct),
    )


def _measure_with_llm_judge(judge: LLMJudge, answers: Answers) -> Measurement:
    marks = judge.mark(answers.records, answers.given)
    verdicts = Verdicts(
        f"the judge's mark, which passes at {PASS_MARK}",
        [mark >= PASS_MARK for mark in marks.values],
        [f'mark {mark:g}' for mark in marks.values],
    )
    measure = Measure.mean([mark / 100 for mark in marks.values])
    return Measurement({'llm_judge': measure}, [marks.note], verdicts, marks.details)


def _measure_captions(name: str, answers: Answers) -> Measurement:
    return Measurement({name: _CAPTION_METRICS[name](answers.captions)}, answers.notes_on_captions)


def _measure(name: str, function: Callable, answers: Answers) -> Measurement:
    result = function(list(answers.texts), list(answers.records))
    is_named = isinstance(result, Mapping) and result and all(isinstance(k, str) for k in result)
    results = (
        {_name_of(name, key): own for key, own in result.items()} if is_named else {name: result}
    )
    notes = [f"{name} got '' for each missing answer"] * (None in answers.given)
    return Measurement({key: _as_measure(key, own, answers) for key, own in results.items()}, notes)


def _name_of(metric: str, value: str) -> str:
    """The prefix keeps two metrics' values apart."""
    return metric if value == metric else f'{metric}_{value}'


def _as_measure(name: str, result: Any, answers: Answers) -> Measure:
    size = len(answers.records)
    values = [] if isinstance(result, Measure) else _as_list(result)
    if values is None:
        raise UserError(
            f'the metric {name} must return a list, a Measure or a dict of them, not {result!r:.60}'
        )
    for record, value in zip(answers.records, values, strict=False):
        if value is not None and not _is_fraction(value):
            raise UserError(
                f'{record.origin}: the metric {name} gave {value!r:.60}; return a number from -1 '
                'to 1, None to leave the row out, or for other units Measure.mean(values, scale=1)'
            )
    measure = result if isinstance(result, Measure) else _mean_of(values)
    if measure.size not in (None, size):
        raise UserError(f'the metric {name} gave {measure.size} values for {size} answers')
    counts = measure.counts(range(size))
    for record, is_finite in zip(answers.records, np.isfinite(counts).all(axis=1), strict=True):
        if not is_finite:
            raise UserError(f'{record.origin}: the metric {name} gave no finite number')
    return measure


def _is_fraction(value: Any) -> bool:
    return isinstance(value, Real | np.bool_) and abs(float(value)) < 1.001  # a cosine's rounding


def _mean_of(values: list) -> Measure:
    is_share = all(isinstance(value, bool | np.bool_ | None) for value in values)
    return Measure.share(values) if is_share else Measure.mean(values)


def _as_list(result: Any) -> list | None:
    result = result.tolist() if hasattr(result, 'tolist') else result  # an array or a tensor
    is_rows = isinstance(result, Iterable) and not isinstance(result, str | dict | set)
    return list(result) if is_rows else None
