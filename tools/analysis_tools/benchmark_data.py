"""Compares the time and memory to open a LingoQA-sized table with mmengine's. Linux only."""

import csv
import json
import os
import random
import subprocess
import sys
import time
from argparse import ArgumentParser
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pyarrow
import pyarrow.parquet
from mmengine.dataset import BaseDataset
from torch.utils.data import DataLoader

from hopmm.datasets import QADataset

QUESTIONS_A_CLIP, WORKERS = 15, 4


class StockDataset(BaseDataset):
    """The baseline: mmengine's own loading, which validates nothing."""

    def load_data_list(self) -> list[dict]:
        with open(self.ann_file, encoding='utf-8') as file:
            return [json.loads(line) for line in file]


def write_tables(folder: Path, size: int) -> None:
    """The same rows as LingoQA's parquet and as a team's JSON Lines and CSV. Images are empty."""
    rng, rows = random.Random(0), []
    words = ['the', 'car', 'is', 'slowing', 'because', 'a', 'pedestrian', 'crosses', 'left', 'lane']
    for _ in range(size // QUESTIONS_A_CLIP):
        segment = f'{rng.getrandbits(128):032x}'
        images = [f'images/train/{segment}/{number}.jpg' for number in range(5)]
        (folder / images[0]).parent.mkdir(parents=True)
        for image in images:
            (folder / image).touch()
        for _ in range(QUESTIONS_A_CLIP):
            question, answer = (' '.join(rng.choices(words, k=count)) for count in (10, 16))
            rows.append((f'{rng.getrandbits(128):032x}', segment, images, question, answer))
    names = ['id', 'clip', 'images', 'question', 'answer']
    columns = [list(column) for column in zip(*rows, strict=True)]
    table = pyarrow.table(columns, names=['question_id', 'segment_id', *names[2:]])
    pyarrow.parquet.write_table(table, folder / 'train.parquet')
    with (folder / 'train.jsonl').open('w') as file:
        file.writelines(json.dumps(dict(zip(names, row, strict=True))) + '\n' for row in rows)
    with (folder / 'train.csv').open('w', newline='') as file:
        csv.writer(file).writerows([names, *((*r[:2], ';'.join(r[2]), *r[3:]) for r in rows)])


def megabytes(file: str, key: str) -> float:
    lines = Path('/proc/self', file).read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(key)) * 1024 / 1e6


def measure(path: str, is_peer: bool) -> dict[str, float]:
    """Memory is counted above what the imports take."""
    before, start = megabytes('status', 'VmRSS'), time.perf_counter()
    dataset: Any = (StockDataset if is_peer else QADataset)(path)
    seconds, peak = time.perf_counter() - start, megabytes('status', 'VmHWM') - before

    def read_all(_: Any) -> float:
        own = megabytes('smaps_rollup', 'Private_Dirty')
        for index in range(0, len(dataset), 4):  # a worker's share, which touches every page
            dataset.get_data_info(index)
        return megabytes('smaps_rollup', 'Private_Dirty') - own

    tasks: Any = range(WORKERS)
    copied = DataLoader(
        tasks, num_workers=WORKERS, collate_fn=read_all, multiprocessing_context='fork'
    )
    return {'seconds': seconds, 'peak': peak, 'worker': max(copied)}


def in_new_process(*arguments: str | os.PathLike) -> dict[str, float]:
    command = [sys.executable, '-W', 'ignore', __file__, '--measure', *arguments]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument('--rows', type=int, nargs='+', default=[42_000, 420_000])
    parser.add_argument('--measure', metavar='FILE', help='measure this file alone')
    parser.add_argument(
        '--peer', action='store_true', help="with --measure, use mmengine's BaseDataset"
    )
    args = parser.parse_args()
    if args.measure:
        print(json.dumps(measure(args.measure, args.peer)))
        return
    print('rows  reader  file MB  seconds (x peer)  peak MB (x peer)  MB copied by a worker')
    for size in args.rows:
        with TemporaryDirectory() as name:
            write_tables(Path(name), size)
            peer = in_new_process(Path(name, 'train.jsonl'), '--peer')
            for reader in ('peer', 'parquet', 'jsonl', 'csv'):
                path = Path(name, f'train.{"jsonl" if reader == "peer" else reader}')
                own = peer if reader == 'peer' else in_new_process(path)
                costs = (f'{own[k]:.1f} ({own[k] / peer[k]:.2f})' for k in ('seconds', 'peak'))
                size_mb = f'{path.stat().st_size / 1e6:.0f}'
                print(size, reader, size_mb, *costs, f'{own["worker"]:.1f}', sep='  ', flush=True)


if __name__ == '__main__':
    main()
