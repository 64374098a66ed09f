"""The datasets of questions, and the functions that go through their rows."""

import os
import pickle
from array import array
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import fields
from logging import WARNING
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.dataset import BaseDataset
from mmengine.logging import print_log

from hopmm.datasets.balancing import balance_corrections
from hopmm.datasets.selection import DriveFilter, draw_share, hold_out
from hopmm.datasets.transforms import LoadFrames
from hopmm.errors import UserError, naming, require_positive_int, some_of
from hopmm.media import Footage, VideoSampling
from hopmm.media.decoding import outline_footage
from hopmm.readers import Problem, Record, RecordFile
from hopmm.readers.choices import choices_in
from hopmm.readers.labels import is_model_labelled
from hopmm.registry import DATASETS
from hopmm.structures import Sample

_SAMPLE_FIELDS = [field.name for field in fields(Sample) if field.name != 'choices']


@DATASETS.register_module()
class QADataset(BaseDataset):
    """A dataset of questions about clips. It reads any supported format, and gives `Sample`s.

    Args:
        ann_file: A file of questions, or a list of files to mix.
        pipeline: Transforms of the dict from `get_data_info`, which must add `frames`. Defaults to
            `LoadFrames`.
        format: The file's format, such as `table` or `lingoqa`. It is detected by default.
        media_root: The folder that relative image and video paths start from. Defaults to the
            file's folder.
        split: A BDD-X list, a part of DRAMA, or a workbook's sheet.
        max_bad_rows: How many bad rows training may skip. A row whose frames cannot be read is then
            returned as a `Problem`, which the loop counts.
        indices: Keeps the rows with these indices. An int keeps that many from the start, or from
            the end if it is negative.
        data_root: The folder that a relative `ann_file` starts from.
        metainfo: Meta information, as for mmengine's `BaseDataset`.
        test_mode: If True, a row without an answer does not count as a bad row.
        lazy_init: Whether to delay reading the files until the dataset is first used.
        share: Keeps this random fraction of the rows. See `share_by`.
        share_seed: The seed that draws the rows for `share` and `without_share`.
        drives: Keeps only the rows of these drives. Defaults to all.
        without_drives: Leaves out the rows of these drives.
        without_share: Leaves out the rows that `share` would keep at this value. Use the two to
            split one file into training and validation sets.
        name_tables: Whether to keep mixed files apart. A row's id becomes `STEM/id`, where `STEM`
            is its file's name without the suffix, and each file gets its own scores.
        encoding: The encoding of a text file, such as `cp1251`. It is detected by default.
        share_by: `group` draws whole drives, or else videos, or else clips. With few of them, it
            draws a block of time, and `without_share` also leaves out a gap beside it. `clip` draws
            single clips, and is the default for the `share` of a config's training data.
        model_labels: Whether to keep the answers of `hopmm label` that nobody has checked.
        balance: Whether to repeat the rarer answers among the corrections of `hopmm label`, and to
            leave out a question whose corrections all have one answer. It is the default for a
            config's training data, unless that has `model_labels`.

    Examples:
        >>> from hopmm.datasets import QADataset
        >>> dataset = QADataset('train.jsonl')
        >>> sample = dataset[0]
        >>> sample.question, sample.frames[0].pixels.shape
        ('What colour is the traffic light?', (240, 320, 3))

        Hold out half of the rows:

        >>> training = QADataset('train.jsonl', without_share=0.5)
        >>> validation = QADataset('train.jsonl', share=0.5)
        >>> len(dataset), len(training), len(validation)
        (6, 3, 3)
    """

    def __init__(
        self,
        ann_file: str | os.PathLike | Sequence[str | os.PathLike],
        pipeline: Sequence[dict | Callable] | None = None,
        format: str | None = None,
        media_root: str | None = None,
        split: str | None = None,
        max_bad_rows: int = 0,
        indices: int | Sequence[int] | None = None,
        data_root: str = '',
        metainfo: dict | None = None,
        test_mode: bool = False,
        lazy_init: bool = False,
        share: float = 1.0,
        share_seed: int = 0,
        drives: Sequence[str] | None = None,
        without_drives: Sequence[str] | None = None,
        without_share: float = 0.0,
        name_tables: bool = False,
        encoding: str | None = None,
        share_by: str = 'group',
        model_labels: bool = False,
        balance: bool = False,
    ) -> None:
        if share_by not in ('group', 'clip'):
            raise UserError(f"share_by must be 'group' or 'clip', not {share_by!r}")
        self.share_by, self.balance = share_by, balance
        if isinstance(share, bool) or not isinstance(share, int | float) or not 0 < share <= 1:
            raise UserError(f'share must be a number above 0 and up to 1, not {share!r}')
        if not isinstance(without_share, int | float) or not 0 <= without_share < share:
            raise UserError(f'without_share must be from 0 to below {share}, not {without_share!r}')
        self.share, self.share_seed, self.without_share = share, share_seed, without_share
        self.drives = DriveFilter(drives, without_drives)
        if max_bad_rows != 0:
            require_positive_int('max_bad_rows', max_bad_rows)
        names: Any = ann_file if isinstance(ann_file, list | tuple) else [ann_file]
        if not names or not all(isinstance(name, str | os.PathLike) for name in names):
            raise UserError(f'ann_file must be a path or a list of paths, not {ann_file!r}')
        self.files = [os.path.join(data_root, name) for name in names]
        self.name_tables = name_tables
        if name_tables and len({Path(file).stem for file in self.files}) < len(self.files):
            raise UserError(f'name_tables needs files of different names, not {ann_file!r}')
        self.reading: dict[str, Any] = dict(
            format=format,
            media_root=media_root,
            split=split,
            encoding=encoding,
            model_labels=model_labels,
        )
        self.max_bad_rows = max_bad_rows
        self.skipped: list[Problem] = []
        self.video = VideoSampling()
        """How frames are sampled from a video. `use_sampling` sets it to the model's."""
        super().__init__(
            self.files[0],
            metainfo,
            indices=indices,
            pipeline=pipeline or [LoadFrames()],
            test_mode=test_mode,
            lazy_init=lazy_init,
        )

    def full_init(self) -> None:
        """Reads the files into packed arrays, which store each clip's paths only once."""
        if self._fully_initialized:
            return
        records, clips = _Packer(), _Packer()
        clip_indices: dict[Footage, int] = {}
        needs_balancing = False
        for record in self._read():
            if self.balance and record.fields and not needs_balancing:
                needs_balancing = is_model_labelled(record)
            if (clip_index := clip_indices.get(record.footage)) is None:
                clip_index = clip_indices[record.footage] = clips.add(tuple(record.footage))
            records.add((*record[:2], clip_index, *record[3:]))
        self.data_bytes, self.data_address = records.arrays()
        self._clips = clips.arrays()
        self._fully_initialized: bool = True
        if self.share < 1 or self.without_share > 0:
            self.get_subset_(self._drawn_rows())
        if self._indices is not None:
            self.get_subset_(self._checked_indices())
        if needs_balancing:
            self.get_subset_(self._balanced_rows())

    def get_data_info(self, idx: int) -> dict[str, Any]:
        """Returns a row without reading its frames.

        Args:
            idx: The row's index.

        Returns:
            The fields of its `Record`, plus `sample_idx` and `video`, which is the `VideoSampling`.
        """
        idx = range(len(self))[idx]
        info = Record(*_unpack(self.data_bytes, self.data_address, idx))._asdict()
        footage = Footage(*_unpack(*self._clips, info['footage']))
        return {**info, 'footage': footage, 'video': self.video, 'sample_idx': idx}

    def is_held_out_of(self, training: 'QADataset') -> bool:
        """Whether these are the rows that `training` leaves out with `without_share`."""
        keys = ('reading', 'share_by', 'share_seed', 'drives')
        return (
            (self.share, self.without_share) == (training.without_share, 0)
            and list(map(os.path.realpath, self.files))
            == list(map(os.path.realpath, training.files))
            and all(getattr(self, key) == getattr(training, key) for key in keys)
        )

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        """Loads a dataloader's batch, and reads each of its clips only once."""
        first = next(iter(self.pipeline.transforms), None)
        with first.reading_once() if isinstance(first, LoadFrames) else nullcontext():
            return [self[index] for index in indices]

    def prepare_data(self, idx: int) -> Sample | Problem:
        """Loads a row through the pipeline.

        Args:
            idx: The row's index.

        Returns:
            The sample, or a `Problem` if its frames cannot be read and `max_bad_rows` is set.
        """
        info = self.get_data_info(idx)
        origin = info['origin']
        try:
            info = self.pipeline(info)
        except UserError as error:
            if self.max_bad_rows:
                return Problem(origin, str(error))
            raise UserError(f'{origin}: {error}') from error
        if info is None or 'frames' not in info:
            raise UserError(f'{origin}: the pipeline gave no frames; start it with LoadFrames')
        return to_sample(info)

    def _read(self) -> Iterator[Record]:
        for path in self.files:
            file = RecordFile(path, **self.reading)
            # A missing answer makes a bad row only in training with max_bad_rows. Otherwise the
            # code that needs the answer reports it.
            needs_answers = self.max_bad_rows > 0 and not self.test_mode and self._is_labelled(path)
            records = file.records(self.max_bad_rows, self.skipped, needs_answers=needs_answers)
            if self.name_tables:
                records = (record.in_table(file.path.stem) for record in records)
            yield from (record for record in records if self.drives.keeps(record.drive))
            for note, count in file.notes.items():
                print_log(f'{path}: {count} {note}', 'current')
        self.drives.check_names(', '.join(self.files))

    def _drawn_rows(self) -> list[int]:
        records, seed = records_of(self), self.share_seed
        clips: list[Hashable] = []
        for record in records:
            clips.append(clips[-1] if record.follows and clips else record.clip_key)
        if self.share_by == 'clip':
            return draw_share(clips, self.share, seed, self.without_share)
        held, gap = hold_out(records, self.without_share or self.share, seed)
        if not self.without_share:
            return sorted(held)
        note = f'{len(held)} rows are held out, and {len(gap)} more as a gap beside them'
        print_log(f'{", ".join(self.files)}: {note}', 'current')
        return sorted(set(draw_share(clips, self.share, seed)) - held - gap)

    def _balanced_rows(self) -> list[int]:
        rows, one_sided, left_out = balance_corrections(iter_records(self))
        files, repeats = ', '.join(self.files), len(rows) + left_out - len(self)
        questions = some_of(f'{question!r} ({answer})' for question, answer in one_sided.items())
        fault = (
            f'a model would learn to give one answer to everything from {questions}; check some '
            'windows that have another answer'
        )
        if not rows:
            raise UserError(f'{files}: {fault}')
        if left_out:
            print_log(f'{files}: {left_out} rows are left out, as {fault}', 'current', WARNING)
        if repeats:
            print_log(f'{files}: {repeats} repeats balance the rarer answers', 'current')
        return rows

    def _is_labelled(self, path: str) -> bool:
        entries = RecordFile(path, **self.reading).entries(needs_files=False, needs_answers=False)
        return any(isinstance(entry, Record) and entry.references for entry in entries)

    def _checked_indices(self) -> list[int]:
        rows, indices = range(len(self)), self._indices
        if isinstance(indices, int) and 0 < abs(indices) <= len(rows):
            return list(rows[:indices] if indices > 0 else rows[indices:])
        if isinstance(indices, Sequence) and all(-len(rows) <= i < len(rows) for i in indices):
            return [rows[index] for index in indices]
        raise UserError(f'{self.ann_file}: `indices` do not fit its {len(rows)} rows')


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


def to_sample(info: dict[str, Any]) -> Sample:
    """Builds a sample from the dict of `get_data_info`, after `frames` has been added."""
    with naming(info.get('origin')):
        choices = choices_in(info.get('fields', {}))
    return Sample(**{key: info[key] for key in _SAMPLE_FIELDS if key in info}, choices=choices)


def records_of(dataset: Any) -> list[Record]:
    return list(iter_records(dataset))


def iter_records(dataset: Any) -> Iterator[Record]:
    rows = (dataset.get_data_info(index) for index in range(len(dataset)))
    return (Record(*(row[key] for key in Record._fields)) for row in rows)


def to_outline(info: dict[str, Any]) -> Sample:
    """Builds a sample with blank frames, to measure its length without decoding any."""
    with naming(info['origin']):
        frames = outline_footage(info['footage'], info['video'])
    return to_sample({**info, 'frames': frames})


def outlines_of(dataset: Any) -> Iterator[Sample]:
    return (to_outline(dataset.get_data_info(index)) for index in range(len(dataset)))


def qa_datasets_in(dataset: Any) -> Iterator[QADataset]:
    """Yields each `QADataset`, also inside wrappers such as `ConcatDataset`."""
    if isinstance(dataset, QADataset):
        yield dataset
    for inner in getattr(dataset, 'datasets', None) or [getattr(dataset, 'dataset', None)]:
        if inner is not None:
            yield from qa_datasets_in(inner)


def use_sampling(dataset: Any, video: VideoSampling) -> None:
    """Sets how the dataset samples frames from videos, to match a model."""
    for part in qa_datasets_in(dataset):
        part.video = video


class _Packer:
    """Pickles objects end to end, in the form of mmengine's `data_bytes` and `data_address`.

    mmengine's own way first holds every object, and then every pickle twice.
    """

    def __init__(self) -> None:
        self._bytes = bytearray()
        self._ends = array('q')

    def add(self, value: Any) -> int:
        self._bytes += pickle.dumps(value)
        self._ends.append(len(self._bytes))
        return len(self._ends) - 1

    def arrays(self) -> tuple[np.ndarray, np.ndarray]:
        return np.frombuffer(self._bytes, np.uint8), np.frombuffer(self._ends, np.int64)


def _unpack(data: np.ndarray, ends: np.ndarray, index: int) -> Any:
    return pickle.loads(data[ends[index - 1] if index else 0 : ends[index]].data)
