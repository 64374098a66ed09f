"""Users' own metrics, from the registry `QA_METRICS`."""

import sys
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from math import isfinite
from numbers import Real
from typing import Any

import numpy as np

from hopmm.errors import UserError
from hopmm.evaluation.answers import Answers
from hopmm.evaluation.measure import Measure, Measurement
from hopmm.evaluation.metrics import METRIC_NAMES, Metric


def plugin_metrics(names: Sequence[str]) -> dict[str, Metric]:
    """Those of `names` that are not built in. One that no plugin registers is refused."""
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
    if isinstance(result, Measure):
        return Measurement({name: result})
    values, size = _as_list(result), len(answers.records)
    if values is None or len(values) != size:
        gave = f'{result!r:.60}' if values is None else f'{len(values)} values'
        raise UserError(f'the metric {name} must return {size} values or a Measure, not {gave}')
    for record, value in zip(answers.records, values, strict=True):
        if value is not None and not (isinstance(value, Real | np.bool_) and isfinite(value)):
            raise UserError(
                f'{record.origin}: the metric {name} gave {value!r:.60}; '
                'return a finite number, or None to leave the row out'
            )
    rows = [row for row, value in enumerate(values) if value is not None]
    kept = [values[row] for row in rows]
    is_share = all(isinstance(value, bool | np.bool_) for value in kept)
    measure = Measure.share(kept) if is_share else Measure.mean(list(map(float, kept)))
    notes = [f'{name} leaves out {size - len(rows)} of {size} rows'] * (len(rows) < size)
    return Measurement({name: measure.on_rows(rows)}, notes)


def _as_list(result: Any) -> list | None:
    result = result.tolist() if hasattr(result, 'tolist') else result  # an array or a tensor
    is_rows = isinstance(result, Iterable) and not isinstance(result, str | dict | set)
    return list(result) if is_rows else None
