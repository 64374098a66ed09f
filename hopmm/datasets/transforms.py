from mmcv.transforms import BaseTransform

from hopmm.datasets.images import read_frame
from hopmm.datasets.records import Record
from hopmm.errors import UserError
from hopmm.registry import TRANSFORMS


@TRANSFORMS.register_module()
class LoadFrames(BaseTransform):
    """Reads a record's `images` into `frames`. Each part resizes and normalises for itself."""

    def transform(self, results: Record) -> Record:
        try:
            return {**results, 'frames': [read_frame(path) for path in results['images']]}
        except UserError as error:
            raise UserError(f'{results["origin"]}: {error}') from error
