"""Compares ways to list choices, with the pretrained SmolVLM-256M on CamVid's drive 0006R0."""

import json
import os
from argparse import ArgumentParser
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from statistics import mean

from scipy.stats import mannwhitneyu

from hopmm import HoPInferencer
from hopmm.config.loading import load_config

WORDINGS: dict[str, Callable[[str, list[str]], str]] = {
    'no list': lambda question, choices: question,
    'a line before': lambda question, choices: f'Possible answers: {" ".join(choices)}\n{question}',
    'bullets before': lambda question, choices: '\n'.join(
        ['Possible answers:', *(f'- {choice}' for choice in choices), question]
    ),
    'quotes after': lambda question, choices: (
        f'{question} Answer ' + ' or '.join(f'"{choice}"' for choice in choices)
    ),
}
WEATHER = dict(
    question='What is the weather like?', choices=['Snow.', 'Overcast and dry.', 'Sunny and dry.']
)
WEATHER_EVERY = 10  # frames, which are all dry


def auroc(rows: list[dict]) -> float:
    """The AUROC within each question that has both answers, averaged."""
    shares: dict[str, tuple[list, list]] = defaultdict(lambda: ([], []))
    for row in rows:
        first = min(row['probabilities'])
        shares[row['question']][row['answer'] != first].append(row['probabilities'][first])
    return mean(mannwhitneyu(a, b)[0] / len(a) / len(b) for a, b in shares.values() if a and b)


def main(folder: Path) -> None:
    frames, results = defaultdict(list), defaultdict(list)
    for name in ('qa_train.jsonl', 'qa2_train.jsonl'):
        for row in map(json.loads, (folder / name).read_text().splitlines()):
            if row['drive'] == '0006R0':
                frames[row['images'][0]].append({'choices': ['Yes.', 'No.'], **row})
    cfg = load_config('smolvlm-256m_camvid', {'model.list_choices': False})
    ask = HoPInferencer(cfg, batch_size=32)
    for number, (image, rows) in enumerate(sorted(frames.items())):
        asked = [
            (row, name, order, wording(row['question'], sorted(row['choices'])[::step]))
            for row in rows + [WEATHER] * (number % WEATHER_EVERY == 0)
            for name, wording in WORDINGS.items()
            for order, step in (('A to Z', 1), ('Z to A', -1))
        ]
        answers = ask(
            folder / image, [each[3] for each in asked], choices=[a[0]['choices'] for a in asked]
        )
        for (row, name, order, _), answer in zip(asked, answers, strict=True):
            found = dict(given=answer['answer'], probabilities=answer['probabilities'])
            results[name, order].append(row | found)

    for (name, order), rows in results.items():
        snow = [row['probabilities']['Snow.'] for row in rows if 'answer' not in row]
        snowy = sum(row['given'] == 'Snow.' for row in rows)
        pairs = zip(results[name, 'A to Z'], results[name, 'Z to A'], strict=True)
        changed = mean(a['given'] != b['given'] for a, b in pairs if 'answer' in a)
        rows = [row for row in rows if 'answer' in row]
        print(
            f'{name}, {order}: accuracy {mean(r["given"] == r["answer"] for r in rows):.1%} of '
            f'{len(rows)}, AUROC {auroc(rows):.1%}, the other order changes {changed:.1%}; '
            f'snow in {snowy} of {len(snow)} frames, at {mean(snow):.1%} on average'
        )


if __name__ == '__main__':
    ArgumentParser(description=__doc__).parse_args()
    main(Path(os.environ.get('HOPMM_DATA', 'data'), 'camvid'))
