"""Turns an output of `hopmm label` into events and a review page. It needs no model."""

import math
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from hopmm.errors import UserError
from hopmm.labelling.corrections import Labels, read_corrections
from hopmm.labelling.events import Event, find_events, refuse_other_table, write_events
from hopmm.labelling.review import write_review
from hopmm.readers.rows.writing import writer_for
from hopmm.utils.files import check_output

FilePath = str | os.PathLike


def search(
    labels: FilePath,
    *,
    events: FilePath | None = None,
    report: FilePath | None = None,
    corrections: FilePath | Sequence[FilePath] = (),
    threshold: float | None = None,
    gap: float = 0.0,
) -> list[Event]:
    """Merges labelled windows into events, as `hopmm label` does without a model.

    A row that a person has edited or ticked counts with their answer, and a confidence of 1.

    Args:
        labels: An output of `hopmm label`, or a corrected copy of one.
        events: A table of the events to write, as a .csv, .xlsx, .parquet or .jsonl file.
        report: An HTML file to write, in which a person reviews windows and sees the events.
        corrections: Tables of checked rows, such as the report saves.
        threshold: The least confidence of a window in an event. For a yes/no question it is the
            least probability of "Yes.". By default, the model's answer decides.
        gap: The longest stretch of other windows that an event may bridge, in seconds.

    Returns:
        The events by file and time, each with its `file`, `start`, `end`, `question`, `answer`
            and its windows' `confidences`. A yes/no question has only its "Yes." spans.

    Examples:
        ```python
        from hopmm.apis.search import search

        search('labels.xlsx', corrections='labels-checked.jsonl', events='events.csv', gap=4)
        ```
    """
    job = Search(events, report, corrections, threshold, gap)
    job.check(inputs=[labels])
    return job.run(labels)


class Search:
    """The arguments of `search`, which `label` checks before it loads a model."""

    def __init__(
        self,
        events: FilePath | None,
        report: FilePath | None,
        corrections: FilePath | Sequence[FilePath],
        threshold: float | None,
        gap: float,
    ) -> None:
        if not (threshold is None or (isinstance(threshold, int | float) and 0 < threshold <= 1)):
            raise UserError(f'--threshold must be above 0 and up to 1, not {threshold!r}')
        if not (isinstance(gap, int | float) and 0 <= gap < math.inf):
            raise UserError(f'--gap must be seconds from 0 up, not {gap!r}')
        self.events = Path(events) if events else None
        self.report = Path(report) if report else None
        self.corrections = [corrections] if isinstance(corrections, FilePath) else corrections
        self.threshold, self.gap = threshold, gap

    def check(self, inputs: Iterable[FilePath]) -> None:
        if self.events:
            writer_for(self.events)
        if self.report and self.report.suffix.lower() not in ('.html', '.htm'):
            raise UserError(f'--report {self.report}: name a file that ends in .html')
        for path in filter(None, (self.events, self.report)):
            check_output(path, [*inputs, *self.corrections])
        if self.events:
            refuse_other_table(self.events)
        read_corrections(self.corrections)

    def run(self, path: FilePath) -> list[Event]:
        labels = Labels(path, self.corrections)
        events = find_events(labels.rows, self.threshold, self.gap)
        if self.events:
            write_events(self.events, events, labels.labelled_by)
        if self.report:
            write_review(self.report, labels, events)
        return events
