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
    sources: Mapping[str, object] | None = None,
) -> None:
    """Writes the page.

    Args:
        sampling: Which frames of a video to show. By default five.
        probes: The scores under each probe of `hopmm test --probe`.
        sources: What was scored, such as `{'Predictions': 'hop.jsonl'}`, for the page's head.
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
    write_page(
        path,
        'report.html',
        sources=sources or {},
        tags=[
            (tag, len(members), [correct[row] for row in members].count(False))
            for tag, members in card.rows_by_tag.items()
        ],
        tables=[score_table(card), *([probe_table(card, probes)] if probes else [])],
        notes=footnotes(card),
        wrong=correct.count(False),
        rule=rule,
        clips=(
            {'rows': members, **thumbnails_of(footage, sampling or VideoSampling())}
            for footage, members in rows.items()
        ),
    )
