"""Times `hopmm score` and its intervals on 2,000 made-up answers, each beside a peer."""

import random
import subprocess
import sys
from argparse import ArgumentParser
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from timeit import repeat

import numpy as np
from scipy.stats import bootstrap

from benchmarking.inputs import sentence, write_rows
from benchmarking.processes import HOPMM
from hopmm.evaluation.bootstrap import RESAMPLES
from hopmm.evaluation.files import score_files

ROWS, QUESTIONS_A_CLIP, TAGS = 2000, 5, 6


def compare(name: str, own: Callable, peer_name: str, peer: Callable) -> None:
    ours, theirs = (median(repeat(task, number=1, repeat=3)) for task in (own, peer))
    print(f'{name}: {ours:.2f} s; {peer_name}: {theirs:.2f} s; ratio {ours / theirs:.2f}')


def main(folder: Path) -> None:
    rng = random.Random(0)
    references, predictions = folder / 'references.jsonl', folder / 'predictions.jsonl'
    for path in (references, predictions):
        rows = (dict(id=n, clip=n // QUESTIONS_A_CLIP, tag=n % TAGS) for n in range(ROWS))
        write_rows(path, (dict(row, question='Why?', answer=sentence(rng, 14)) for row in rows))

    run = partial(subprocess.run, check=True, capture_output=True)
    score: list = [
        *HOPMM,
        'score',
        predictions,
        '--references',
        references,
        '--metrics',
        'accuracy',
    ]
    torch = [sys.executable, '-c', 'import torch']
    compare('hopmm score, accuracy', partial(run, score), 'import torch', partial(run, torch))

    metrics = ['accuracy', 'bleu_1', 'bleu_2', 'bleu_3', 'bleu_4', 'rouge_l', 'cider']
    compare(
        f'{len(metrics)} metrics with intervals, overall and for {TAGS} tags',
        lambda: score_files([predictions], references, metrics)[0].as_dict(),
        'scipy, as many intervals of ready values',
        lambda: [
            bootstrap([np.arange(size) % 2], np.mean, n_resamples=RESAMPLES, method='percentile')
            for size in [ROWS, *[ROWS // TAGS] * TAGS] * len(metrics)
        ],
    )


if __name__ == '__main__':
    ArgumentParser(description=__doc__).parse_args()
    with TemporaryDirectory() as temporary:
        main(Path(temporary))
