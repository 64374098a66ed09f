from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from mmengine.dataset import BaseDataset

from hopmm.config.components import build
from hopmm.datasets.building import for_training
from hopmm.datasets.dataset import QADataset
from hopmm.datasets.selection import DriveFilter
from hopmm.errors import UserError
from hopmm.registry import DATASETS

_CLASSES = (
    *('sky', 'building', 'pole', 'road', 'pavement', 'tree'),
    *('sign', 'fence', 'car', 'pedestrian', 'cyclist'),
)
_UNLABELLED, _IGNORED = 11, 255


@DATASETS.register_module()
class CamVidDataset(BaseDataset):
    """CamVid's frames and label maps, for training a segmenter with mmsegmentation.

    Frames are `SPLIT/NAME.jpg` or `.png`, and label maps are `SPLITannot/NAME.png`. A frame's drive
    is its name up to the first `_`.

    Args:
        data_root: The folder that holds the splits.
        split: The name of the split's folder, such as `train`.
        pipeline: mmsegmentation's transforms.
        drives: Keeps only the frames of these drives. Defaults to all.
        without_drives: Leaves out the frames of these drives.
        frames_of: The arguments of a `QADataset`. Only the frames that it uses are kept.
    """

    METAINFO: ClassVar[dict] = {'classes': _CLASSES}

    def __init__(
        self,
        data_root: str,
        split: str,
        pipeline: Sequence[dict | Callable],
        drives: Sequence[str] | None = None,
        without_drives: Sequence[str] | None = None,
        frames_of: Mapping | None = None,
    ) -> None:
        self.frames_of = frames_of
        self.folder = Path(data_root, split)
        self.drives = DriveFilter(drives, without_drives)
        super().__init__(pipeline=pipeline)

    def load_data_list(self) -> list[dict[str, Any]]:
        images = sorted(p for p in self.folder.glob('[!.]*') if p.suffix in ('.jpg', '.png'))
        if not images:
            raise UserError(f'{self.folder} has no .jpg or .png frames; set HOPMM_DATA')
        if self.frames_of is not None:
            cfg = for_training({'type': QADataset, **self.frames_of})
            questions = build(DATASETS, cfg, 'frames_of')
            clips = (questions.get_data_info(row)['footage'] for row in range(len(questions)))
            shown = {Path(image).resolve() for clip in clips for image in clip.images}
            if not (images := [image for image in images if image.resolve() in shown]):
                raise UserError(f'frames_of shows none of the frames in {self.folder}')
        rows = [self._row(p) for p in images if self.drives.keeps(p.stem.partition('_')[0])]
        self.drives.check_names(str(self.folder))
        return rows

    def _row(self, image: Path) -> dict[str, Any]:
        labels = Path(f'{self.folder}annot', f'{image.stem}.png')
        if not labels.is_file():
            raise UserError(f'{image} has no label map {labels}')
        return {
            'img_path': str(image),
            'seg_map_path': str(labels),
            'label_map': {_UNLABELLED: _IGNORED},
            'reduce_zero_label': False,
            'seg_fields': [],
        }
