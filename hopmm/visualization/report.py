"""One HTML page with the scores and every answer. It has no script, and loads nothing."""

import base64
import io
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader
from PIL import Image

from hopmm.errors import UserError
from hopmm.evaluation import Scorecard
from hopmm.evaluation.tables import footnotes, probe_table, score_table
from hopmm.files import atomic_path
from hopmm.media import Footage, VideoSampling
from hopmm.media.loading import read_footage
from hopmm.visualization.frames import label_of

_THUMBNAIL = (320, 240)


def write_report(
    path: Path,
    card: Scorecard,
    sampling: VideoSampling | None = None,
    probes: Mapping[str, Scorecard] | None = None,
) -> None:
    rows = defaultdict(list)
    for record, answer, correct in zip(card.records, card.answers, card.correct, strict=True):
        rows[record.footage].append({'record': record, 'answer': answer, 'correct': correct})
    environment = Environment(loader=PackageLoader('hopmm.visualization', '.'), autoescape=True)
    page = environment.get_template('report.html').stream(
        tables=[score_table(card), *([probe_table(card, probes)] if probes else [])],
        notes=footnotes(card),
        wrong=len(card.correct) - sum(card.correct),
        rule='Lingo-Judge' if 'lingo_judge' in card.measures else 'exact match',
        clips=(
            {'rows': members, **_thumbnails(footage, sampling or VideoSampling())}
            for footage, members in rows.items()
        ),
    )
    with atomic_path(path) as draft:
        page.dump(str(draft), encoding='utf-8', errors='replace')


def _thumbnails(footage: Footage, sampling: VideoSampling) -> dict[str, Any]:
    try:
        frames = read_footage(footage, sampling)
    except UserError as error:  # scoring needs no frames, so they may be on another machine
        return {'fault': str(error)}
    thumbnails = []
    for frame in frames:
        picture, jpeg = Image.fromarray(frame.pixels), io.BytesIO()
        picture.thumbnail(_THUMBNAIL)
        picture.save(jpeg, 'JPEG', quality=70)
        thumbnails.append((base64.b64encode(jpeg.getvalue()).decode(), label_of(frame)))
    return {'thumbnails': thumbnails}
