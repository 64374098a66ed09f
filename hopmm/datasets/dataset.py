import os
from collections.abc import Callable, Sequence
from typing import Any

from mmengine.dataset import BaseDataset

from hopmm.datasets.records import Record, to_sample
from hopmm.datasets.table import read_table
from hopmm.datasets.transforms import LoadFrames
from hopmm.errors import UserError
from hopmm.registry import DATASETS
from hopmm.structures import Sample


@DATASETS.register_module()
class QADataset(BaseDataset):
    """The questions of a table, as `Sample`s. It takes `BaseDataset`'s options, such as `indices`.

    Args:
        pipeline: Transforms of a record, which must add `frames`. By default `LoadFrames`.
    """

    def __init__(
        self,
        ann_file: str | os.PathLike,
        pipeline: Sequence[dict | Callable] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(os.fspath(ann_file), pipeline=pipeline or [LoadFrames()], **options)

    def load_data_list(self) -> list[Record]:
        records = read_table(self.ann_file)
        if isinstance(self._indices, int):
            fits = 0 < abs(self._indices) <= len(records)
        else:
            fits = all(-len(records) <= index < len(records) for index in self._indices or ())
        if not fits:
            raise UserError(f'{self.ann_file}: `indices` do not fit its {len(records)} rows')
        return records

    def prepare_data(self, idx: int) -> Sample:
        record = super().prepare_data(idx)
        if record is None or 'frames' not in record:
            origin = self.get_data_info(idx)['origin']
            raise UserError(f'{origin}: the pipeline gave no frames; start it with LoadFrames')
        return to_sample(record)
