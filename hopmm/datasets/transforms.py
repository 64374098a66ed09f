from typing import Any

from mmcv.transforms import BaseTransform

from hopmm.media.loading import read_footage
from hopmm.registry import TRANSFORMS


@TRANSFORMS.register_module()
class LoadFrames(BaseTransform):
    """Reads a record's `footage` into `frames`. Each part resizes and normalises for itself."""

    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        return {**results, 'frames': read_footage(results['footage'], results['video'])}
