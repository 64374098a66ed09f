"""The report: each question's most confident windows, and the least sure."""

import heapq
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from hopmm.media import Footage, VideoSampling
from hopmm.readers.rows.writing import Table
from hopmm.visualization.pages import thumbnails_of, write_page

_MOST_QUESTIONS, _SUREST, _LEAST_SURE = 30, 4, 8

_Row = Mapping[str, Any]
_Heap = list[tuple[float, int, _Row]]


class _Review:
    """The report's section for one question. It keeps only the rows that it will show."""

    def __init__(self, question: str) -> None:
        self.question = question
        self._counts: Counter[str | None] = Counter()
        self._surest: dict[str | None, _Heap] = defaultdict(list)
        self._least_sure: _Heap = []

    def add(self, number: int, row: _Row) -> None:
        answer = row['answer'] if row['choices'] else None  # free answers are ranked together
        self._counts[answer] += 1
        _keep_largest(self._surest[answer], (row['confidence'], -number, row), _SUREST)
        _keep_largest(self._least_sure, (-row['confidence'], -number, row), _LEAST_SURE)

    def selections(self) -> Iterator[tuple[str, list[tuple[int, _Row]]]]:
        """Yields the groups of rows to show. The rarest answer is first, as users search for it."""
        for answer, count in reversed(self._counts.most_common()):
            share = f'{count} of {self._counts.total()} rows'
            title = 'Most confident' if answer is None else f'Most confident: {answer} ({share})'
            yield title, _in_order(self._surest[answer])
        yield 'Least sure: correct these first', _in_order(self._least_sure)


def write_review(
    path: Path, table: Table, out: Path, labelled_by: str, sampling: VideoSampling
) -> None:
    questions = Counter(row['question'] for row in table.rows())
    reviews = {text: _Review(text) for text, _ in questions.most_common(_MOST_QUESTIONS)}
    for number, row in enumerate(table.rows(), start=2):
        if row['question'] in reviews and row['confidence'] is not None:
            reviews[row['question']].add(number, row)

    def frames_of(row: _Row) -> dict[str, Any]:
        names = filter(None, row.get('images') or [row['file']])
        files = [os.path.relpath(os.path.join(out.parent.resolve(), name)) for name in names]
        footage = Footage.of(files, row['start'], row['end'], video=row['end'] is not None)
        return thumbnails_of(footage, sampling)

    write_page(
        path,
        'labels.html',
        table=out.name,
        labelled_by=labelled_by,
        reviews=list(reviews.values()),
        left_out=len(questions) - len(reviews),
        frames_of=frames_of,
    )


def _keep_largest(heap: _Heap, entry: tuple[float, int, _Row], count: int) -> None:
    (heapq.heappush if len(heap) < count else heapq.heappushpop)(heap, entry)


def _in_order(heap: _Heap) -> list[tuple[int, _Row]]:
    return [(-negated, row) for _, negated, row in sorted(heap, reverse=True)]
