"""The metrics by name: hopmm's, and users' own from the registry `QA_METRICS`."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from hopmm.errors import UserError
from hopmm.evaluation.accuracy import token_f1
from hopmm.evaluation.answers import Answers
from hopmm.evaluation.captions import Captions, require_tools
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


class MetricInputs(NamedTuple):
    """What a metric may need before there are any answers."""

    records: Sequence[Record]
    lingo_judge: str
    llm_judge: LLMJudge | None


def prepare_metrics(names: Sequence[str], inputs: MetricInputs) -> dict[str, Metric]:
    """Loads what each metric needs, and refuses one that is unknown or cannot run."""
    known = _BUILT_IN | _registered(names)
    return {name: known[name](name, inputs) for name in names}


def measure_choices(name: str, answers: Answers) -> Measurement:
    if not any(answers.probabilities):
        raise UserError(f'{name} needs the probabilities of choices, and there are none')
    measure = CHOICE_METRICS[name](answers.probabilities, answers.records)
    return Measurement({name: measure}, answers.notes_on_choices)


def _accuracy(name: str, _: MetricInputs) -> Metric:
    return lambda answers: Measurement({name: Measure.share(answers.exact_matches)})


def _token_f1(name: str, _: MetricInputs) -> Metric:
    def measure(answers: Answers) -> Measurement:
        values = list(map(token_f1, answers.texts, answers.references))
        note = 'token_f1 counts shared words; an LLM can mark their meaning, with --judge-url'
        return Measurement({name: Measure.mean(values)}, [note])

    return measure


def _lingo_judge(name: str, inputs: MetricInputs) -> Metric:
    judge = LingoJudge(inputs.lingo_judge)

    def measure(answers: Answers) -> Measurement:
        questions = [record.question for record in answers.records]
        logits, cut = judge.logits(questions, answers.references, answers.texts)
        correct = answers.unless_missing([logit > 0 for logit in logits])
        total = sum(map(len, answers.references))
        note = f'lingo_judge: {cut} of {total} inputs were cut at {MAX_TOKENS} tokens'
        return Measurement({name: Measure.share(correct)}, [note], Verdicts('Lingo-Judge', correct))

    return measure


def _caption_metric(name: str, _: MetricInputs) -> Metric:
    require_tools(name)
    measure = _CAPTION_METRICS[name]
    return lambda answers: Measurement({name: measure(answers.captions)}, answers.notes_on_captions)


def _choice_metric(name: str, _: MetricInputs) -> Metric:
    return partial(measure_choices, name)


def _llm_judge(name: str, inputs: MetricInputs) -> Metric:
    if (judge := inputs.llm_judge) is None:
        raise UserError(
            'llm_judge has no default endpoint; give --judge-url and --judge-model, '
            "or a QAMetric's judge_url and judge_model"
        )

    def measure(answers: Answers) -> Measurement:
        marks = judge.mark(answers.records, answers.given)
        verdicts = Verdicts(
            f"the judge's mark, which passes at {PASS_MARK}",
            [mark >= PASS_MARK for mark in marks.values],
            [f'mark {mark:g}' for mark in marks.values],
        )
        mean = Measure.mean([mark / 100 for mark in marks.values])
        return Measurement({name: mean}, [marks.note], verdicts, marks.details)

    return measure


def _drivelm(name: str, inputs: MetricInputs) -> Metric:
    require_tools(name)
    require_drivelm_tags(inputs.records)
    return partial(measure_drivelm, judge=inputs.llm_judge)


# They are not in `QA_METRICS`, since importing a registry imports mmengine and OpenCV.
_BUILT_IN: dict[str, Callable[[str, MetricInputs], Metric]] = {
    'accuracy': _accuracy,
    'token_f1': _token_f1,
    'lingo_judge': _lingo_judge,
    **dict.fromkeys(_CAPTION_METRICS, _caption_metric),
    **dict.fromkeys(CHOICE_METRICS, _choice_metric),
    'llm_judge': _llm_judge,
    'drivelm': _drivelm,
}
METRIC_NAMES = tuple(_BUILT_IN)


def _registered(names: Sequence[str]) -> dict[str, Callable[[str, MetricInputs], Metric]]:
    """Looks up the names that are not built in, and refuses any that no plugin has registered."""
    wanted = [name for name in names if name not in METRIC_NAMES]
    if not wanted and 'hopmm.registry' not in sys.modules:
        return {}  # nothing is registered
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
    return dict.fromkeys(wanted, lambda name, _: partial(_run_plugin, name, registered[name]))


def _run_plugin(name: str, function: Callable, answers: Answers) -> Measurement:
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
