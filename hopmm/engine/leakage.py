"""Hashes of what a model was trained on, so that it is not validated or tested on the same."""

import hashlib
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from mmengine.dataset import BaseDataset

from hopmm.datasets.dataset import qa_datasets_in, records_of
from hopmm.datasets.digests import describe_data
from hopmm.errors import UserError
from hopmm.evaluation.benchmarks import is_benchmark
from hopmm.media.archives import open_file
from hopmm.models.checkpoints.folder import Checkpoint, read_trained_on
from hopmm.readers import Record
from hopmm.readers.groups import group_of

_SAMPLED_BYTES = 2**16
_REMEDY = (
    'validate on part of the training file instead: give that to val_dataloader.dataset with '
    'share=0.05, and set train_dataloader.dataset.without_share=0.05'
)


def hash_data(dataset: Any) -> set[int]:
    """Hashes a dataset's groups and files. Files count by content, so they may move."""
    records = [record for part in qa_datasets_in(dataset) for record in records_of(part)]
    if not records:  # a segmenter's frames, whose label maps can give the answers away
        rows = (
            map(dataset.get_data_info, range(len(dataset)))
            if isinstance(dataset, BaseDataset)
            else ()
        )
        return {number for row in rows if (number := _hash_file(row.get('img_path') or ''))}
    return {number for _, _, number in _hashes(records, with_groups=True)}


def find_leak(
    records: Sequence[Record], trained: Collection[int], allowed_drives: Collection[str] = ()
) -> str | None:
    """Describes the first record whose group or file is in `trained`, from `hash_data`.

    A benchmark's own split may divide a drive, so only its files count.
    """
    allowed = {f'the drive {name}' for name in allowed_drives}
    leaks: dict[int, str] = {}
    for record, what, number in _hashes(records, not is_benchmark(records)) if trained else ():
        if number in trained and what not in allowed:
            leaks.setdefault(id(record), f'{record.origin}: {what} is in the training data')
    if not leaks:
        return None
    return f'{next(iter(leaks.values()))} ({len(leaks)} of {len(records)} rows leak)'


def check_unseen(
    dataset: Any, model: Any, checkpoint: Checkpoint, allowed_drives: Collection[str]
) -> None:
    """Refuses test data that the checkpoint was trained on."""
    trained = read_trained_on(model, checkpoint.folder)
    leak = find_leak(records_of(dataset), trained, allowed_drives)
    if checkpoint.meta['format_version'] == 1:  # which hashed only whole tables
        tables = [table['digests'] for table in checkpoint.meta.get('data', ())]
        for table in map(describe_data, qa_datasets_in(dataset)):
            leak = f'{table["files"]} is the training data' if table['digests'] in tables else leak
    if leak:
        raise UserError(
            f'{leak}, so {checkpoint.folder} would score too well; test on other drives, or pass '
            '--allow-leakage'
        )


def check_held_out(training: Any, validation: Any, trained: Collection[int], cfg: Mapping) -> None:
    """Refuses to choose the best checkpoint on a test file, or on data in `trained`."""
    tested, validated = ((cfg.get(f'{k}_dataloader') or {}).get('dataset') for k in ('test', 'val'))
    if tested and tested == validated:
        raise UserError('save_best: val_dataloader and test_dataloader have the same data set')
    test_files = (tested or {}).get('ann_file') or []
    test_files = set(map(str, test_files if isinstance(test_files, list) else [test_files]))
    test_files -= {file for part in qa_datasets_in(training) for file in part.files}
    for part in filter(len, qa_datasets_in(validation)):
        is_lingoqa = part.get_data_info(0)['fields'].get('benchmark') == 'lingoqa'
        for file in part.files:
            words = re.split(r'[\W_]', f'{Path(file).stem} {part.reading["split"]}'.lower())
            is_tested = file in test_files and part.reading['split'] == (tested or {}).get('split')
            if is_tested or 'test' in words or (is_lingoqa and 'train' not in words):
                raise UserError(f'save_best: {file} is a test file; {_REMEDY}')
        # A block of time belongs to a drive that is trained on, and has a gap instead.
        is_holdout = any(map(part.is_held_out_of, qa_datasets_in(training)))
        if not is_holdout and (leak := find_leak(records_of(part), trained)):
            raise UserError(f'save_best: {leak}; {_REMEDY}')


def _hashes(records: Sequence[Record], with_groups: bool) -> Iterator[tuple[Record, str, int]]:
    files = dict.fromkeys(file for record in records for file in record.footage.files)
    with ThreadPoolExecutor(8) as threads:  # on a network disk, the time goes to waiting
        contents = dict(zip(files, threads.map(_hash_file, files), strict=True))
    for record in records:
        for file in record.footage.files:
            if (number := contents[file]) is not None:
                yield record, file, number
        if not record.footage.files:
            yield record, 'the question', _hash(repr((record.question, list(record.history))))
        kind, name = group_of(record)
        if with_groups and kind != 'video' and name in (record.drive, record.clip):
            yield record, f'the {kind} {name}', _hash(f'{kind} {name}')


def _hash_file(path: str) -> int | None:
    """Hashes a file's size and its middle. None for a bad file, which loading will report."""
    with suppress(OSError, UserError), open_file(path) as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(size - _SAMPLED_BYTES, 0) // 2)
        return _hash(b'%d %b' % (size, file.read(_SAMPLED_BYTES)))
    return None


def _hash(content: str | bytes) -> int:
    content = content.encode('utf-8', 'backslashreplace') if isinstance(content, str) else content
    return int.from_bytes(hashlib.sha256(content).digest()[:8], 'big', signed=True)
