"""Compares the time and memory to open a LingoQA-sized table with mmengine's. Linux only."""

import csv
import json
import random
import time
from argparse import ArgumentParser
from pathlib import Path
from tempfile import TemporaryDirectory

import pyarrow
import pyarrow.parquet
from mmengine.dataset import BaseDataset

from benchmarking.inputs import sentence, write_rows
from benchmarking.processes import host_bytes, in_new_process
from hopmm.datasets import QADataset

QUESTIONS_A_CLIP = 15


class StockDataset(BaseDataset):
    """The baseline: mmengine's own loading, which validates nothing."""

    def load_data_list(self) -> list[dict]:
        with open(self.ann_file, encoding='utf-8') as file:
            return [json.loads(line) for line in file]


def write_tables(folder: Path, size: int) -> None:
    """The same rows as LingoQA's parquet and as a team's JSON Lines and CSV. Images are empty."""
    rng, rows = random.Random(0), list[dict]()
    for _ in range(size // QUESTIONS_A_CLIP):
        clip = f'{rng.getrandbits(128):032x}'
        images = [f'images/train/{clip}/{number}.jpg' for number in range(5)]
        (folder / images[0]).parent.mkdir(parents=True)
        for image in images:
            (folder / image).touch()
        for _ in range(QUESTIONS_A_CLIP):
            text = dict(question=sentence(rng, 10), answer=sentence(rng, 16))
            rows.append(dict(id=f'{rng.getrandbits(128):032x}', clip=clip, images=images, **text))
    write_rows(folder / 'train.jsonl', rows)
    names = ['question_id', 'segment_id', 'images', 'question', 'answer']
    table = pyarrow.Table.from_pylist(rows).rename_columns(names)
    pyarrow.parquet.write_table(table, folder / 'train.parquet')
    with (folder / 'train.csv').open('w', newline='') as file:
        cells = ((row | {'images': ';'.join(row['images'])}).values() for row in rows)
        csv.writer(file).writerows([rows[0], *cells])


def measure(reader: type, path: Path) -> tuple[float, float]:
    """Returns the seconds, and the peak in MB above what the imports take."""
    before, start = host_bytes(field='VmRSS'), time.perf_counter()
    reader(str(path))
    return time.perf_counter() - start, (host_bytes() - before) / 1e6


if __name__ == '__main__':
    parser = ArgumentParser(description=__doc__)
    parser.add_argument('--rows', type=int, nargs='+', default=[42_000, 420_000])
    for size in parser.parse_args().rows:
        with TemporaryDirectory() as folder:
            write_tables(Path(folder), size)
            peer = in_new_process(measure, StockDataset, Path(folder, 'train.jsonl'))
            print(f'{size} rows. mmengine: {peer[0]:.1f} s, {peer[1]:.1f} MB', flush=True)
            for path in sorted(Path(folder).glob('train.*')):
                seconds, peak = in_new_process(measure, QADataset, path)
                ratios = f'{seconds / peer[0]:.2f} and {peak / peer[1]:.2f} times those'
                print(f'{path.name}: {seconds:.1f} s, {peak:.1f} MB; {ratios}', flush=True)
