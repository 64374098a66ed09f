from collections.abc import Iterator

from hopmm.datasets.dataset import QADataset
from hopmm.readers import Record
from hopmm.registry import DATASETS


@DATASETS.register_module()
class ClipDataset(QADataset):
    """A `QADataset` that has each clip once, for training on frames alone.

    It takes the same arguments. Each clip keeps its first question, and rows without frames are
    dropped.

    Examples:
        >>> from hopmm.datasets import ClipDataset, QADataset
        >>> len(QADataset('train.jsonl')), len(ClipDataset('train.jsonl'))
        (6, 2)
    """

    def _read(self) -> Iterator[Record]:
        seen = set()
        for record in super()._read():
            if record.footage.files and record.footage not in seen:
                seen.add(record.footage)
                yield record
