"""One HTML page with the scores and every answer."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from hopmm.evaluation import Scorecard
from hopmm.evaluation.tables import footnotes, probe_table, score_table
from hopmm.media import VideoSampling
from hopmm.visualization.pages import thumbnails_of, write_page


def write_report(
    path: Path,
    card: Scorecard,
    sampling: VideoSampling | None = None,
    probes: Mapping[str, Scorecard] | None = None,
) -> None:
    rows = defaultdict(list)
    for record, answer, correct in zip(card.records, card.answers, card.correct, strict=True):
        rows[record.footage].append({'record': record, 'answer': answer, 'correct': correct})
    write_page(
        path,
        'report.html',
        tables=[score_table(card), *([probe_table(card, probes)] if probes else [])],
        notes=footnotes(card),
        wrong=len(card.correct) - sum(card.correct),
        rule='Lingo-Judge' if 'lingo_judge' in card.measures else 'exact match',
        clips=(
            {'rows': members, **thumbnails_of(footage, sampling or VideoSampling())}
            for footage, members in rows.items()
        ),
    )
