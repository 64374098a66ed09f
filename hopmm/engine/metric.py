from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

from mmengine.dist import all_gather_object, is_main_process
from mmengine.evaluator import BaseMetric

from hopmm.errors import UserError
from hopmm.evaluation import accuracy
from hopmm.evaluation.predictions import write_predictions
from hopmm.registry import METRICS
from hopmm.structures import Prediction, Sample


@METRICS.register_module()
class QAMetric(BaseMetric):
    """`accuracy` over all samples, and `accuracy/TAG` for each tag.

    Args:
        out_file: Where to write the predictions.
    """

    def __init__(self, out_file: str | None = None, prefix: str | None = None) -> None:
        super().__init__(prefix=prefix)
        self.out_file = out_file

    def process(self, data_batch: Sequence[Sample], data_samples: Sequence[Prediction]) -> None:
        for sample, prediction in zip(data_batch, data_samples, strict=True):
            row = {key: getattr(sample, key) for key in ('id', 'question', 'references', 'tag')}
            self.results.append({**row, 'origin': sample.origin, 'answer': prediction.answer})

    def compute_metrics(self, results: list[dict[str, Any]]) -> dict[str, float]:
        groups = {'accuracy': results}
        for tag in sorted({row['tag'] for row in results} - {None}):
            groups[f'accuracy/{tag}'] = [row for row in results if row['tag'] == tag]
        return {
            name: accuracy([row['answer'] for row in rows], [row['references'] for row in rows])
            for name, rows in groups.items()
        }

    def evaluate(self, size: int) -> dict[str, float]:
        """Gathers by id, with no shared disk; a sampler's padding repeats count once."""
        shares = all_gather_object(self.results)
        unique: dict[tuple[str, str], dict[str, Any]] = {}
        for row in (row for rows in zip_longest(*shares) for row in rows if row):
            unique.setdefault((row['id'], row['origin']), row)  # mixed tables may share ids
        self.results.clear()
        if len(unique) != size:
            raise UserError(
                f'{len(unique)} different samples were answered, of {size}; '
                'the loader must not drop or repeat any'
            )
        results = list(unique.values())
        if self.out_file and is_main_process():
            write_predictions(Path(self.out_file), results)
        prefix = f'{self.prefix}/' if self.prefix else ''
        return {prefix + name: value for name, value in self.compute_metrics(results).items()}
