from pathlib import Path
from typing import Any

from mmcv.transforms import BaseTransform

from hopmm.errors import UserError
from hopmm.readers.findings.cells import FileCell
from hopmm.registry import TRANSFORMS


def label_map_of(image: str) -> Path:
    path = Path(f'{Path(image).parent}annot', f'{Path(image).stem}.png')
    if not path.is_file():
        raise UserError(f'{image} has no label map {path}')
    return path


@TRANSFORMS.register_module()
class NameLabelMap(BaseTransform):
    """Adds a `findings` column to a CamVid-QA row, with the path of its true label map."""

    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        images = results['footage'].images
        cell = FileCell.of(str(label_map_of(images[0])), '', images)
        return {**results, 'fields': {**results['fields'], 'findings': cell}}
