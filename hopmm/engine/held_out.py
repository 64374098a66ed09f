"""Checks that a validation set is fit for choosing the best checkpoint."""

import re
from collections.abc import Hashable, Iterator, Mapping
from pathlib import Path
from typing import Any

from hopmm.datasets.dataset import qa_datasets_in
from hopmm.errors import UserError

_REMEDY = (
    'validate on clips of the training file instead: give that to val_dataloader.dataset with '
    'share=0.05, and set train_dataloader.dataset.without_share=0.05'
)


def check_held_out(training: Any, validation: Any, cfg: Mapping) -> None:
    """Raises a `UserError` if the validation set is a test file or shares training frames."""
    tested, validated = ((cfg.get(f'{k}_dataloader') or {}).get('dataset') for k in ('test', 'val'))
    if tested and tested == validated:
        raise UserError('save_best: val_dataloader and test_dataloader have the same data set')
    test_files = (tested or {}).get('ann_file') or []
    test_files = set(map(str, test_files if isinstance(test_files, list) else [test_files]))
    test_files -= {file for part in qa_datasets_in(training) for file in part.files}
    for part in qa_datasets_in(validation):
        is_lingoqa = part.get_data_info(0)['fields'].get('benchmark') == 'lingoqa'
        for file in part.files:
            words = re.split(r'[\W_]', f'{Path(file).stem} {part.reading["split"]}'.lower())
            is_tested = file in test_files and part.reading['split'] == (tested or {}).get('split')
            if is_tested or 'test' in words or (is_lingoqa and 'train' not in words):
                raise UserError(f'save_best: {file} is a test file; {_REMEDY}')
    held_out = dict(_footage_of(validation))
    for key, origin in _footage_of(training):
        if key in held_out:
            raise UserError(f'save_best: {held_out[key]} has frames of {origin}; {_REMEDY}')


def _footage_of(dataset: Any) -> Iterator[tuple[Hashable, str]]:
    for part in qa_datasets_in(dataset):
        for index in range(len(part)):
            row = part.get_data_info(index)
            footage = row['footage']
            for key in [footage] if footage.video else footage.images:
                yield key, row['origin']
