"""The HTML reports of scores and of labels. Each is one file with no script, and loads nothing."""

import heapq
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader

from hopmm.errors import UserError
from hopmm.evaluation import Scorecard
from hopmm.evaluation.measure import Verdicts
from hopmm.evaluation.tables import footnotes, probe_table, score_table
from hopmm.media import Footage, VideoSampling
from hopmm.media.decoding import read_footage
from hopmm.readers.rows.writing import Table
from hopmm.utils.files import atomic_path
from hopmm.visualization.pictures import base64_jpeg, captions_of

_VERDICTS = {True: 'right', False: 'wrong', None: ''}
_MOST_QUESTIONS, _SUREST, _LEAST_SURE = 30, 4, 8
_Row = Mapping[str, Any]
_Heap = list[tuple[float, int, _Row]]
_ENLARGED = (640, 480)  # each frame is embedded once, and a click shows it at this size


def write_report(
    path: Path,
    card: Scorecard,
    sampling: VideoSampling | None = None,
    probes: Mapping[str, Scorecard] | None = None,
    scored: Mapping[str, object] | None = None,
) -> None:
    """Writes the page.

    Args:
        sampling: Which frames of a video to show. By default five.
        probes: The scores under each probe of `hopmm test --probe`.
        scored: What was scored, such as `{'Predictions': 'hop.jsonl'}`, for the page's head.
    """
    rows = defaultdict(list)
    rule, correct, remarks = card.verdicts or Verdicts('exact match', card.correct)
    # The page's filter knows a tag by its number, so that a user's text never gets into the CSS.
    tag_numbers = defaultdict(list)
    for number, members in enumerate(card.rows_by_tag.values()):
        for row in members:
            tag_numbers[row].append(number)
    for row, record in enumerate(card.records):
        verdict, remark = _VERDICTS[correct[row]], remarks[row] if remarks else ''
        answer, tags = card.answers[row], tag_numbers[row]
        rows[record.footage].append(
            dict(record=record, answer=answer, verdict=verdict, remark=remark, tags=tags)
        )
    _write_page(
        path,
        'report.html',
        scored=scored or {},
        tags=[
            (tag, len(members), [correct[row] for row in members].count(False))
            for tag, members in card.rows_by_tag.items()
        ],
        tables=[score_table(card), *([probe_table(card, probes)] if probes else [])],
        notes=footnotes(card),
        wrong=correct.count(False),
        rule=rule,
        clips=(
            {'rows': members, **_thumbnails_of(footage, sampling or VideoSampling())}
            for footage, members in rows.items()
        ),
    )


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
        return _thumbnails_of(footage, sampling)

    _write_page(
        path,
        'labels.html',
        table=out.name,
        labelled_by=labelled_by,
        reviews=list(reviews.values()),
        left_out=len(questions) - len(reviews),
        frames_of=frames_of,
    )


def _write_page(path: Path, template: str, **values: Any) -> None:
    environment = Environment(loader=PackageLoader('hopmm.visualization', '.'), autoescape=True)
    page = environment.get_template(template).stream(**values)
    with atomic_path(path) as draft:
        page.dump(str(draft), encoding='utf-8', errors='replace')


def _thumbnails_of(footage: Footage, sampling: VideoSampling) -> dict[str, Any]:
    """The `clip` that page.html's `frames` shows."""
    try:
        frames = read_footage(footage, sampling)
    except UserError as error:  # the frames may be on another machine
        return {'fault': str(error)}
    captions = captions_of(frames, [Path(file).name for file in footage.files])
    jpegs = (base64_jpeg(frame, _ENLARGED) for frame in frames)
    return {'thumbnails': list(zip(jpegs, captions, strict=True))}


def _keep_largest(heap: _Heap, entry: tuple[float, int, _Row], count: int) -> None:
    (heapq.heappush if len(heap) < count else heapq.heappushpop)(heap, entry)


def _in_order(heap: _Heap) -> list[tuple[int, _Row]]:
    return [(-negated, row) for _, negated, row in sorted(heap, reverse=True)]
