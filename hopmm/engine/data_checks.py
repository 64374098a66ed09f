"""Refuses data that a model was trained on, or whose columns cannot serve its hints."""

import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from mmengine.dataset import BaseDataset

from hopmm.datasets.dataset import (
    QADataset,
    iter_records,
    outlines_of,
    qa_datasets_in,
    records_of,
    use_sampling,
)
from hopmm.errors import UserError
from hopmm.evaluation.benchmarks import is_benchmark
from hopmm.media.archives import hash_files
from hopmm.models.checkpoints.folder import Checkpoint, read_trained_on
from hopmm.models.checkpoints.peft_folder import is_peft_folder
from hopmm.models.hints.columns import check_cells, column_words
from hopmm.models.sources.column import column_sources
from hopmm.readers.digests import describe_data
from hopmm.readers.leakage import find_leak, hash_records, refusal_of

_REMEDY = (
    'validate on part of the training file instead: give that to val_dataloader.dataset with '
    'share=0.05, and set train_dataloader.dataset.without_share=0.05'
)


def hash_data(dataset: Any) -> set[int]:
    """Hashes a dataset's groups and files."""
    records = [record for part in qa_datasets_in(dataset) for record in records_of(part)]
    if not records:  # a segmenter's frames, whose label maps can give the answers away
        has_rows = isinstance(dataset, BaseDataset)
        rows = map(dataset.get_data_info, range(len(dataset))) if has_rows else ()
        return set(hash_files(row.get('img_path') or '' for row in rows).values())
    return hash_records(records)


def leak_in(dataset: Any, trained: Collection[int], allowed: Collection[str] = ()) -> str | None:
    """Describes a dataset's first leak. A benchmark's own split may divide a drive."""
    records = records_of(dataset)
    return find_leak(records, trained, not is_benchmark(records), allowed)


def check_unseen(dataset: Any, model: Any, start: str | None, allowed: Collection[str]) -> None:
    """Refuses test data that the checkpoint `start`, or a part of the model, was trained on."""
    checkpoint = Checkpoint.open(start) if start and not is_peft_folder(start) else None
    folder = checkpoint.folder if checkpoint else None
    leak = leak_in(dataset, read_trained_on(model, folder), allowed)
    if checkpoint and checkpoint.meta['format_version'] == 1:
        tables = checkpoint.meta.get('data', ())
        for part in qa_datasets_in(dataset):
            leak = f'{part.files[0]} is the training data' if _is_among(part, tables) else leak
    if leak:
        raise refusal_of(leak, folder or 'the model')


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
        if not is_holdout and (leak := leak_in(part, trained)):
            raise UserError(f'save_best: {leak}; {_REMEDY}')


def check_columns(model: Any, dataset: Any, is_holdout: bool = False) -> None:
    """Refuses, before any work, the columns that cannot serve the hints that read them."""
    hints = column_words(model)
    for part in qa_datasets_in(dataset):
        for source in () if is_holdout else column_sources(model):  # a few rows may match nothing
            source.check_table(iter_records(part), model.video)
        if hints and len(part.pipeline.transforms) == 1:  # others may edit columns
            use_sampling(part, model.video)
            check_cells(hints, outlines_of(part))


def _is_among(part: QADataset, tables: Sequence[Mapping]) -> bool:
    """Format 1 hashed only whole tables, in the `custom` recipes without 5% of their clips."""
    own = [describe_data(part)]
    if any(table['files'] == own[0]['files'] for table in tables):
        with suppress(UserError):  # one clip has no 5%
            rest = QADataset(part.files, without_share=0.05, share_by='clip', **part.reading)
            own.append(describe_data(rest))
    return any(table['digests'] == each['digests'] for table in tables for each in own)
