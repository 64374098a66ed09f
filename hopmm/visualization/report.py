"""One HTML page with the scores and every answer."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from hopmm.evaluation import Scorecard
from hopmm.evaluation.measure import Verdicts
from hopmm.evaluation.tables import footnotes, probe_table, score_table
from hopmm.media import VideoSampling
from hopmm.visualization.pages import thumbnails_of, write_page

_VERDICTS = {True: 'right', False: 'wrong', None: ''}


def write_report(
    path: Path,
    card: Scorecard,
    sampling: VideoSampling | None = None,
    probes: Mapping[str, Scorecard] | None = None,
) -> None:
    rows = defaultdict(list)
    rule, correct, remarks = card.verdicts or Verdicts('exact match', card.correct)
    for row, record in enumerate(card.records):
        verdict, remark = _VERDICTS[correct[row]], remarks[row] if remarks else ''
        rows[record.footage].append(
            dict(record=record, answer=card.answers[row], verdict=verdict, remark=remark)
        )
    write_page(
        path,
        'report.html',
        tables=[score_table(card), *([probe_table(card, probes)] if probes else [])],
        notes=footnotes(card),
        wrong=correct.count(False),
        rule=rule,
        clips=(
            {'rows': members, **thumbnails_of(footage, sampling or VideoSampling())}
            for footage, members in rows.items()
        ),
    )
