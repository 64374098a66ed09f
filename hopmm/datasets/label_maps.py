"""Frames with label maps, on which mmsegmentation trains a segmenter or a head."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from mmengine.dataset import BaseDataset
from mmengine.structures import PixelData
from torch.utils.data import Dataset

from hopmm.config.components import build
from hopmm.datasets.building import for_training
from hopmm.datasets.dataset import QADataset, iter_records, qa_datasets_in
from hopmm.datasets.selection import DriveFilter
from hopmm.errors import UserError, naming
from hopmm.media import VideoSampling
from hopmm.media.decoding import read_sizes
from hopmm.media.frame import Frame
from hopmm.media.images import read_frame
from hopmm.readers import Record
from hopmm.readers.findings.cells import FINDINGS, ClassNames
from hopmm.readers.findings.finding import Found
from hopmm.readers.findings.geometry import area_of
from hopmm.readers.findings.masks import IGNORED, paint_label_map
from hopmm.readers.findings.reading import read_cell
from hopmm.readers.findings.vocabulary import UNLABELLED, in_plain_words
from hopmm.registry import DATASETS
from hopmm.structures.context import select_columns
from hopmm.utils.compat.openmmlab import import_toolbox

_CAMVID_CLASSES = (
    *('sky', 'building', 'pole', 'road', 'pavement', 'tree'),
    *('sign', 'fence', 'car', 'pedestrian', 'cyclist'),
)
_CAMVID_VOID = 11


@DATASETS.register_module()
class LabelMapDataset(Dataset):
    """The annotated frames of a table, with their findings as label maps, for mmsegmentation.

    Each frame comes once, in RGB. Class 0 is whatever lies between boxes.

    Args:
        dataset: The config of a `QADataset`, or of a wrapper of some. Rows without `findings` are
            passed over.
        video: How frames are sampled from a video, as for `HoP`.
    """

    def __init__(self, dataset: Mapping, video: Mapping | None = None) -> None:
        self.dataset = build(DATASETS, dataset, 'dataset')
        self.sampling = VideoSampling.from_config(video)
        self.frames: list[tuple[Record, int]] = []
        """Each frame, as a row about its clip and its position in that clip."""
        areas, seen = defaultdict[str, float](float), set[str | tuple]()
        for record in self._annotated_clips():
            for position, found in enumerate(self._read(record)[1]):
                images = record.footage.images
                key = images[position] if images else (record.footage, position)
                if found is not None and key not in seen:
                    seen.add(key)
                    for finding in in_plain_words(found):
                        areas[finding.label] += area_of(finding)
                    self.frames.append((record, position))
        if not areas:
            raise UserError(
                f'a head learns from the column "{FINDINGS}", and no training row has any; '
                '`hopmm data generate` writes such a table'
            )
        self.metainfo = {'classes': [UNLABELLED, *sorted(areas)]}
        self.shares = [1.0, *(areas[label] / len(self.frames) for label in sorted(areas))]
        """How much of a frame each class covers on average. Class 0 counts as all of it."""

    def __len__(self) -> int:
        return len(self.frames)

    def __getitem__(self, index: int) -> dict[str, Any]:
        record, position = self.frames[index]
        frames, found = self._read(record)
        images = record.footage.images
        frame = read_frame(images[position]) if images else frames[position]
        labels = paint_label_map(found[position] or (), self.metainfo['classes'])
        sample = import_toolbox('mmseg', 'structures').SegDataSample()
        sample.gt_sem_seg = PixelData(data=torch.from_numpy(labels)[None])
        return {'inputs': torch.tensor(np.moveaxis(frame.pixels, 2, 0)), 'data_samples': sample}

    def _annotated_clips(self) -> Iterator[Record]:
        seen = set()
        for part in qa_datasets_in(self.dataset):
            for record in iter_records(part):
                if record.footage not in seen and select_columns(record.fields, [FINDINGS]):
                    seen.add(record.footage)
                    yield record

    def _read(self, record: Record) -> tuple[list[Frame], list[Found]]:
        """Returns a clip's frames, of which only a video's are decoded, and their findings."""
        cell = select_columns(record.fields, [FINDINGS])[FINDINGS]
        with naming(f'{record.origin}: "{FINDINGS}"'):
            frames = read_sizes(record.footage, self.sampling)
            return frames, read_cell(cell, frames, ClassNames())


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

    METAINFO: ClassVar[dict] = {'classes': _CAMVID_CLASSES}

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
            records = iter_records(build(DATASETS, cfg, 'frames_of'))
            shown = {Path(image).resolve() for each in records for image in each.footage.images}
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
            'label_map': {_CAMVID_VOID: IGNORED},
            'reduce_zero_label': False,
            'seg_fields': [],
        }
