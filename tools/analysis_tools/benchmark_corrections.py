"""Runs the loop of docs/labelling.md on CamVid, with the true answers in a person's place.

The pretrained model labels the training drives. The first rows of the review's queue get their true
answers, `custom` is trained on them, and each model labels a drive that none has seen. A second
call with the same --work-dir goes on where the first was stopped.
"""

import os
from argparse import ArgumentParser
from pathlib import Path
from statistics import fmean

from hopmm.apis.label import label
from hopmm.apis.runs import test, train
from hopmm.config.loading import load_config
from hopmm.evaluation.tables import as_columns
from hopmm.labelling.corrections import Labels
from hopmm.labelling.queue import review_queue
from hopmm.readers import Record
from hopmm.readers.table import write_table

CHOICES, TEST_DRIVE = ['Yes.', 'No.'], 'Seq05VD'
SCORES = 'accuracy', 'auroc'


def reviewed(labels: Labels, held_out: str) -> list[Record]:
    """Returns the whole queue, as the page would save it."""
    rows = [row for row in labels.rows if row.drive != held_out]
    records = {record.id: record for record in labels.records()}
    return [
        row._replace(
            references=[row.fields['source_answer']], fields={**row.fields, 'checked': 'x'}
        )
        for row in (records[each.id] for each in review_queue(rows))
    ]


def scores_of(options: dict, folder: Path, corrections: list[Record]) -> dict[str, float]:
    options, table = {**options, 'work_dir': str(folder)}, folder / 'checked.jsonl'
    if corrections:
        write_table(table, corrections)
        options |= {f'{key}_dataloader.dataset.ann_file': str(table) for key in ('train', 'val')}
        train(load_config('custom', {**options, 'resume': True}))
    start = folder if corrections else None
    out = folder / 'predictions.jsonl'
    return test(load_config('custom', options), start, out, pretrained=not corrections)


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument('--base', default='HuggingFaceTB/SmolVLM-256M-Instruct')
    parser.add_argument('--held-out', default=TEST_DRIVE, help='or one of the training drives')
    parser.add_argument('--seeds', type=int, nargs='+', default=[0, 1, 2])
    parser.add_argument('--features', help='a folder that `hopmm cache` has filled, to save time')
    parser.add_argument('--work-dir', type=Path, default=Path('work_dirs/corrections'))
    args = parser.parse_args()
    camvid = Path(os.environ.get('HOPMM_DATA', 'data'), 'camvid')
    scored = camvid / ('qa_test.jsonl' if args.held_out == TEST_DRIVE else 'qa_train.jsonl')
    options = {
        'model.base': args.base,
        'model.processor.do_image_splitting': False,
        'model.llm.recompute': False,
        'model.max_new_tokens': 8,
        'feature_cache.folder': args.features,
        'test_cfg.choices': CHOICES,
        'test_dataloader.batch_size': 16,
        'test_dataloader.dataset.ann_file': str(scored),
        'test_dataloader.dataset.drives': [args.held_out],
        **{f'{key}_dataloader.num_workers': 0 for key in ('train', 'val', 'test')},
    }
    out, model = args.work_dir / 'labels.jsonl', load_config('custom', options)
    label(camvid / 'qa_train.jsonl', model=model, out=out, choices=CHOICES, workers=0)
    queue = reviewed(Labels(out), args.held_out)

    rows = [['Corrections', *(f'{name}, and by seed' for name in SCORES)]]
    for count in (0, 50, 200):
        runs = [
            scores_of(
                {**options, 'randomness.seed': seed},
                args.work_dir / f'{args.held_out}-{count}-seed{seed}',
                queue[:count],
            )
            for seed in args.seeds[: None if count else 1]
        ]
        by_seed = ([run[name] for run in runs] for name in SCORES)
        cells = (f'{fmean(own):.1f} ({", ".join(f"{x:.1f}" for x in own)})' for own in by_seed)
        rows.append([str(count), *cells])
    print(as_columns(rows))


if __name__ == '__main__':
    main()
