from typing import Any

from hopmm.datasets.dataset import iter_records, qa_datasets_in
from hopmm.models.sources.column import column_sources


def check_findings(model: Any, dataset: Any) -> None:
    """Refuses, before any work, the columns of findings that cannot serve their tables."""
    for source in column_sources(model):
        for part in qa_datasets_in(dataset):
            source.check_table(iter_records(part), model.video)
