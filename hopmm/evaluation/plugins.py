"""Users' own metrics, from the registry `QA_METRICS`."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from hopmm.errors import UserError
from hopmm.evaluation.answers import Answers
from hopmm.evaluation.measure import Measure, Measurement
from hopmm.evaluation.metrics import METRIC_NAMES, Metric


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
