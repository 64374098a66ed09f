from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from mmcv.transforms import BaseTransform

from hopmm.media.decoding import read_footage
from hopmm.media.frame import Frame
from hopmm.registry import TRANSFORMS


@TRANSFORMS.register_module()
class LoadFrames(BaseTransform):
    """Reads a row's `footage`, and adds the list `frames` to its dict.

    Frames keep their original size, since each part of the model resizes and normalises them
    itself.

    Examples:
        >>> from hopmm.datasets import LoadFrames, QADataset
        >>> row = QADataset('train.jsonl').get_data_info(0)
        >>> LoadFrames()(row)['frames'][0].pixels.shape
        (240, 320, 3)
    """

    _clips: dict[tuple, list[Frame]] | None = None

    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        clip = results['footage'], results['video']
        if self._clips is None:
            return {**results, 'frames': read_footage(*clip)}
        if clip not in self._clips:
            self._clips[clip] = read_footage(*clip)
        return {**results, 'frames': list(self._clips[clip])}

    @contextmanager
    def reading_once(self) -> Iterator[None]:
        self._clips = {}
        try:
            yield
        finally:
            self._clips = None
