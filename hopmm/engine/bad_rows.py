from collections.abc import Sequence
from typing import Any

from mmengine.dist import all_gather_object
from mmengine.logging import MMLogger

from hopmm.datasets.dataset import qa_datasets_in
from hopmm.errors import UserError
from hopmm.readers import Problem
from hopmm.structures import Sample


class BadRowCount:
    """Counts the rows that training skips on all ranks, and enforces `max_bad_rows`."""

    def __init__(self, dataset: Any, logger: MMLogger) -> None:
        parts = list(qa_datasets_in(dataset))
        self.limit = sum(part.max_bad_rows for part in parts)
        self.skipped: set[Problem] = set()
        self._logger = logger
        self._add([problem for part in parts for problem in part.skipped])

    def good_ones(self, loaded: Sequence[Sample | Problem]) -> list[Sample]:
        """Returns the valid samples, and counts the rest. Every rank must call it at each step."""
        if self.limit:
            shares = all_gather_object([item for item in loaded if isinstance(item, Problem)])
            self._add([problem for share in shares for problem in share])
        return [item for item in loaded if isinstance(item, Sample)]

    def _add(self, problems: Sequence[Problem]) -> None:
        for problem in problems:
            if problem not in self.skipped:
                self.skipped.add(problem)
                count = f'bad row {len(self.skipped)}, and max_bad_rows is {self.limit}'
                if len(self.skipped) > self.limit:
                    raise UserError(f'{problem} ({count})')
                self._logger.warning(f'Skipped {problem} ({count})')
