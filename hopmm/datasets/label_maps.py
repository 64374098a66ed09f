from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from mmengine.structures import PixelData
from torch.utils.data import Dataset

from hopmm.config.components import build
from hopmm.datasets.dataset import iter_records, qa_datasets_in
from hopmm.errors import UserError
from hopmm.media import Footage, VideoSampling
from hopmm.media.loading import read_footage, read_sizes
from hopmm.readers import Record
from hopmm.readers.findings.cells import FINDINGS
from hopmm.readers.findings.class_names import ClassNames
from hopmm.readers.findings.finding import Finding, Found
from hopmm.readers.findings.geometry import area_of
from hopmm.readers.findings.masks import paint_label_map
from hopmm.readers.findings.plain_words import UNLABELLED, in_plain_words
from hopmm.readers.findings.reading import read_cell
from hopmm.registry import DATASETS
from hopmm.structures.context import select_columns
from hopmm.utils.compat.openmmlab import import_toolbox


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
            for position, found in enumerate(self._findings_of(record)):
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
        if images := record.footage.images:
            (frame,) = read_footage(Footage((images[position],)), self.sampling)
        else:
            frame = read_footage(record.footage, self.sampling)[position]
        findings: Sequence[Finding] = self._findings_of(record)[position] or ()
        labels = paint_label_map(findings, self.metainfo['classes'])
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

    def _findings_of(self, record: Record) -> list[Found]:
        cell = select_columns(record.fields, [FINDINGS])[FINDINGS]
        try:
            return read_cell(cell, read_sizes(record.footage, self.sampling), ClassNames())
        except UserError as error:
            raise UserError(f'{record.origin}: "{FINDINGS}": {error}') from error
