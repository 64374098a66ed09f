from collections.abc import Iterator

from hopmm.datasets.dataset import QADataset
from hopmm.readers import Record
from hopmm.registry import DATASETS


@DATASETS.register_module()
class ClipDataset(QADataset):
    """Each clip of a question set once, with its first question: for learning from frames alone."""

    def _read(self) -> Iterator[Record]:
        seen = set()
        for record in super()._read():
            if record.footage.files and record.footage not in seen:
                seen.add(record.footage)
                yield record
