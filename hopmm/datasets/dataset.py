import os
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any

from mmengine.dataset import BaseDataset
from mmengine.logging import print_log

from hopmm.datasets.packing import Packer, unpack
from hopmm.datasets.selection import DriveFilter, draw_share
from hopmm.datasets.transforms import LoadFrames
from hopmm.errors import UserError, require_positive_int
from hopmm.media import Footage, VideoSampling
from hopmm.media.loading import outline_footage
from hopmm.readers import Problem, Record, RecordFile
from hopmm.registry import DATASETS
from hopmm.structures import Sample

_SAMPLE_FIELDS = [field.name for field in fields(Sample) if field.name != 'choices']


@DATASETS.register_module()
class QADataset(BaseDataset):
    """The questions of a file in any format, as `Sample`s.

    Args:
        ann_file: A file, or a list of them to mix.
        pipeline: Transforms of a record's dict, which must add `frames`. By default `LoadFrames`.
        format, media_root, split, encoding: See `RecordFile`.
        max_bad_rows: How many rows training may skip. One that turns out bad only as its frames
            are read comes as a `Problem`, for the loop to count.
        test_mode: Rows without an answer are not bad rows.
        indices, data_root, metainfo, lazy_init: As for `BaseDataset`.
        share, share_seed: Keeps this share of the clips, each with all its questions.
        without_share: Leaves out the clips that `share` would keep at this value.
        drives, without_drives: See `DriveFilter`.
        name_tables: Keeps mixed files apart. A row's id becomes `STEM/id`, after its file's name
            without the suffix, and each file gets scores of its own.
    """

    shares_frames = False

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
    ) -> None:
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
            format=format, media_root=media_root, split=split, encoding=encoding
        )
        self.max_bad_rows = max_bad_rows
        self.skipped: list[Problem] = []
        self.video = VideoSampling()
        """See `use_sampling`."""
        super().__init__(
            self.files[0],
            metainfo,
            indices=indices,
            pipeline=pipeline or [LoadFrames()],
            test_mode=test_mode,
            lazy_init=lazy_init,
        )

    def full_init(self) -> None:
        """Packs each record as it is read, and each clip's paths once."""
        if self._fully_initialized:
            return
        records, clips = Packer(), Packer()
        places: dict[Footage, int] = {}
        clip_keys: list[Hashable] = []
        is_drawn = self.share < 1 or self.without_share > 0
        for record in self._read():
            if is_drawn:
                clip_keys.append(clip_keys[-1] if record.follows and clip_keys else record.clip_key)
            if (place := places.get(record.footage)) is None:
                place = places[record.footage] = clips.add(tuple(record.footage))
            records.add((*record[:2], place, *record[3:]))
        self.data_bytes, self.data_address = records.arrays()
        self._clips = clips.arrays()
        self._fully_initialized: bool = True
        if is_drawn:
            self.get_subset_(draw_share(clip_keys, self.share, self.share_seed, self.without_share))
        if self._indices is not None:
            self.get_subset_(self._checked_indices())

    def get_data_info(self, idx: int) -> dict[str, Any]:
        """A `Record` as a dict, with `video`, the sampling."""
        idx = range(len(self))[idx]
        info = Record(*unpack(self.data_bytes, self.data_address, idx))._asdict()
        footage = Footage(*unpack(*self._clips, info['footage']))
        return {**info, 'footage': footage, 'video': self.video, 'sample_idx': idx}

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        """A loader's batch. See `sharing_frames`."""
        steps = self.pipeline.transforms if self.shares_frames else []
        if len(steps) != 1 or type(steps[0]) is not LoadFrames:
            return [self[index] for index in indices]
        with steps[0].reading_once():
            return [self[index] for index in indices]

    def prepare_data(self, idx: int) -> Sample | Problem:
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
            # Only training skips rows. Without that, whoever needs the answers reports their lack.
            needs_answers = self.max_bad_rows > 0 and not self.test_mode and self._is_labelled(path)
            records = file.records(self.max_bad_rows, self.skipped, needs_answers=needs_answers)
            if self.name_tables:
                records = (record.in_table(file.path.stem) for record in records)
            yield from (record for record in records if self.drives.keeps(record.drive))
            for note, count in file.source.notes.items():
                print_log(f'{path}: {count} {note}', 'current')
        self.drives.check_names(', '.join(self.files))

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


def to_sample(info: dict[str, Any]) -> Sample:
    """From `get_data_info`'s dict, once it has `frames`."""
    return Sample(**{key: info[key] for key in _SAMPLE_FIELDS if key in info})


def to_record(info: dict[str, Any]) -> Record:
    return Record(*(info[key] for key in Record._fields))


def to_outline(info: dict[str, Any]) -> Sample:
    """The sample with blanks for its frames, to measure it without decoding them."""
    try:
        return to_sample({**info, 'frames': outline_footage(info['footage'], info['video'])})
    except UserError as error:
        raise UserError(f'{info["origin"]}: {error}') from error


def outlines_of(dataset: Any) -> Iterator[Sample]:
    return (to_outline(dataset.get_data_info(index)) for index in range(len(dataset)))


def qa_datasets_in(dataset: Any) -> Iterator[QADataset]:
    """Looks through mmengine's wrappers, such as `ConcatDataset` and `RepeatDataset`."""
    if isinstance(dataset, QADataset):
        yield dataset
    for inner in getattr(dataset, 'datasets', None) or [getattr(dataset, 'dataset', None)]:
        if inner is not None:
            yield from qa_datasets_in(inner)


def use_sampling(dataset: Any, video: VideoSampling) -> None:
    """Makes the data set turn videos into frames as a model expects."""
    for part in qa_datasets_in(dataset):
        part.video = video


@contextmanager
def sharing_frames(dataset: Any) -> Iterator[None]:
    """A batch's questions about one clip then get the same `Frame`s, which are read once.

    A subclass, or a pipeline with more than `LoadFrames`, might change them in place, and does not.
    """
    if type(dataset) is not QADataset:
        yield
        return
    dataset.shares_frames = True
    try:
        yield
    finally:
        dataset.shares_frames = False
