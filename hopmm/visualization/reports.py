"""The HTML report of scores, which has no script."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hopmm.errors import UserError
from hopmm.evaluation import Scorecard
from hopmm.evaluation.measure import Verdicts
from hopmm.evaluation.tables import footnotes, probe_table, score_table
from hopmm.media import Footage, VideoSampling
from hopmm.media.decoding import read_footage
from hopmm.visualization.pages import write_page
from hopmm.visualization.pictures import base64_jpeg, captions_of

_VERDICTS = {True: 'right', False: 'wrong', None: ''}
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
    write_page(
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


def _thumbnails_of(footage: Footage, sampling: VideoSampling) -> dict[str, Any]:
    """The `clip` that page.html's `frames` shows."""
    try:
        frames = read_footage(footage, sampling)
    except UserError as error:  # the frames may be on another machine
        return {'fault': str(error)}
    captions = captions_of(frames, [Path(file).name for file in footage.files])
    jpegs = (base64_jpeg(frame, _ENLARGED) for frame in frames)
    return {'thumbnails': list(zip(jpegs, captions, strict=True))}
