"""From annotated clips to a table of questions."""

import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from random import Random

from hopmm.apis.questions.facts import Fact, Kind, Name, draw_questions
from hopmm.apis.questions.truth import FrameTruth, is_askable
from hopmm.errors import UserError, naming, some_of
from hopmm.media import VideoSampling
from hopmm.media.decoding import read_sizes
from hopmm.readers import Record, RecordFile, read_records
from hopmm.readers.choices import CHOICES
from hopmm.readers.findings.cells import FINDINGS, ClassNames
from hopmm.readers.findings.coverage import Coverage
from hopmm.readers.findings.data_sets import list_clips
from hopmm.readers.findings.reading import open_document, read_cell
from hopmm.readers.labels import LABELLED_BY, MODEL_LABELLED
from hopmm.readers.rows import column_name
from hopmm.readers.table import check_table_path, write_table
from hopmm.registry import QUESTIONS

_LEAST_CLIPS = 8  # fewer are seldom different enough to be balanced
_CLIPS_AT_ONCE = 500  # a longer drive is balanced in parts, which bounds the memory


@dataclass
class Summary:
    """What `generate_questions` wrote."""

    questions: Counter[str] = field(default_factory=Counter)
    """The number of questions of each kind."""
    clips: int = 0
    """How many clips the source has."""
    unannotated: int = 0
    """How many of them have a frame that no annotation covers."""
    asked: int = 0
    """How many of them got a question."""
    drives: set[str] = field(default_factory=set)
    """The names of the drives, as given or as guessed."""
    classes: set[str] = field(default_factory=set)
    """The classes that the annotations show, in plain words."""
    skipped: list[str] = field(default_factory=list)
    """What is wrong with each clip that could not be read."""

    def __str__(self) -> str:
        lines = [f'{self.questions.total()} questions about {self.asked} of {self.clips} clips']
        lines += [f'{number:8} {kind}' for kind, number in self.questions.most_common()]
        lines.append(f'{len(self.drives)} drive(s): {some_of(self.drives) or "none"}')
        if vague := [name for name in self.classes if not is_askable(name)]:
            lines.append(f'Not asked about, as vague, a number or background: {some_of(vague, 20)}')
        lines += [f'Left out {problem}' for problem in self.skipped]
        if self.unannotated:
            lines.append(f'{self.unannotated} clips have no annotation, and were left out')
        return '\n'.join(lines)


def generate_questions(
    source: str | os.PathLike,
    out: str | os.PathLike,
    per_clip: float = 16,
    kinds: Sequence[str] | None = None,
    seed: int = 0,
    media_root: str | None = None,
    avoid: Sequence[str | os.PathLike] = (),
    max_bad_clips: int = 0,
    field_of_view: float | None = None,
    model: str | None = None,
) -> Summary:
    """Writes a table of true and balanced questions, as `hopmm data generate` does.

    Args:
        source: A table with `findings`, or a COCO, YOLO, KITTI, BDD100K or mmdetection3d data set.
        out: The .jsonl file to write.
        per_clip: The mean number of questions about a clip. There may be fewer to balance.
        kinds: Names from `QUESTIONS`. By default, all.
        seed: The seed that draws the questions and their wordings.
        media_root: The folder of the images, if they are not in their usual place.
        avoid: Tables of questions, such as a test set, whose wordings are never used.
        max_bad_clips: How many clips may be skipped because they cannot be read.
        field_of_view: The camera's view along the frame's longer side, in degrees. It serves where
            no distance is annotated. By default, answers hold for any view from 50 to 120.
        model: A config, checkpoint or export whose `SceneWords` sources annotate raw footage. The
            source is then a video, or a folder of videos and images.

    Returns:
        The counts of questions and clips.

    Examples:
        ```python
        from hopmm.apis.questions import generate_questions

        print(generate_questions('annotations/instances_train.json', 'qa.jsonl'))
        ```
    """
    source, out = Path(source), Path(out)
    if not 0 < per_clip < math.inf:
        raise UserError(f'the questions per clip must be a number above 0, not {per_clip:g}')
    if field_of_view is not None and not 1 <= field_of_view < 180:
        raise UserError(f'the field of view must be from 1 to under 180, not {field_of_view:g}')
    chosen = _kinds_named(kinds)
    is_avoided = _matcher({x.question for table in avoid for x in read_records(table)})
    check_table_path(out, [source, *avoid])
    if out.exists():  # it may hold corrections, or a model may have been trained on it
        raise UserError(f'{out} exists; delete it, or give another name')
    if not source.exists():
        raise UserError(f'{source}: no such file or folder')
    if model is None:
        clips = _read_annotated(source, media_root)
    else:
        from hopmm.apis.questions.annotating import annotate  # which imports torch

        clips = annotate(source, model, out.with_suffix(''))
    summary = Summary(clips=len(clips), drives={x.drive for x in clips if x.drive})

    def records() -> Iterator[Record]:
        for part, own in enumerate(_parts_of_drives(clips)):
            truths = dict(_truths_of(own, field_of_view, max_bad_clips, summary))
            facts, random = _facts_of(truths, chosen, summary), Random(f'{seed} {part}')
            drawn = list(draw_questions(facts, per_clip * len(truths), random, is_avoided))
            summary.asked += len({each.clip for each in drawn})
            for number, tag, text, answer, choices in sorted(drawn, key=lambda each: each.clip):
                name = str(summary.questions.total())
                summary.questions[tag] += 1
                fields = {**({CHOICES: choices} if choices else {}), **own[number].fields}
                yield own[number]._replace(
                    id=name, question=text, references=[answer], tag=tag, fields=fields
                )
        if not summary.questions:
            raise UserError(
                f'{out} is not written: no question has different, certain answers within a '
                f'drive, among {summary.clips - summary.unannotated} annotated clips'
            )

    write_table(out, records())
    return summary


def _kinds_named(names: Sequence[str] | None) -> dict[str, Kind]:
    known: Mapping[str, Kind] = QUESTIONS.module_dict  # type: ignore[assignment]
    if unknown := [name for name in names or () if name not in known]:
        raise UserError(f'no kind of question {some_of(unknown)}; there are {", ".join(known)}')
    return {name: kind for name, kind in known.items() if not names or name in names}


def _read_annotated(source: Path, media_root: str | None) -> list[Record]:
    """Returns a record without a question for each clip, with its cell as the field `findings`."""
    if (listed := list_clips(source, media_root)) is not None:
        mark = {LABELLED_BY: MODEL_LABELLED} if _is_model_labelled(source) else {}
        return [clip._replace(fields={**clip.fields, **mark}) for clip in listed]
    if source.is_dir():
        raise UserError(f'{source} is no YOLO, KITTI or BDD100K folder; raw footage needs --model')
    clips, coverage = {}, Coverage()
    file = RecordFile(source, media_root=media_root, needs_questions=False, model_labels=True)
    for record in file.records(needs_answers=False):
        if record.footage.files and record.footage not in clips:
            names = {key: column_name(key) for key in record.fields}
            fields = {
                FINDINGS if name == FINDINGS else key: record.fields[key]
                for key, name in names.items()
                if name != CHOICES
            }
            if FINDINGS not in fields:
                raise UserError(
                    f'{record.origin}: "{FINDINGS}" is missing; raw footage needs --model'
                )
            with naming(record.origin):  # it refuses one file of findings for two images
                coverage.covers(fields[FINDINGS], record.footage)
            clips[record.footage] = record._replace(fields=fields, history=(), follows=None)
    return list(clips.values())


def _is_model_labelled(source: Path) -> bool:
    is_json = source.suffix.lower() == '.json'
    return is_json and MODEL_LABELLED in str(getattr(open_document(str(source)), 'info', ''))


def _truths_of(
    clips: Sequence[Record], field_of_view: float | None, max_bad_clips: int, summary: Summary
) -> Iterator[tuple[int, list[FrameTruth]]]:
    """Yields the number and the frames of each clip that can be read and is annotated."""
    for number, clip in enumerate(clips):
        try:
            frames = read_sizes(clip.footage, VideoSampling(num_frames=8))
            found = read_cell(clip.fields[FINDINGS], frames, ClassNames())
        except UserError as error:
            summary.skipped.append(problem := f'{clip.origin}: {error}')
            if len(summary.skipped) > max_bad_clips:
                raise UserError(f'{problem}; --max-bad-clips skips such clips') from error
            continue
        if None in found:
            summary.unannotated += 1
        else:
            pairs = zip(frames, found, strict=True)
            yield number, [FrameTruth.of(frame, own or [], field_of_view) for frame, own in pairs]


def _facts_of(
    truths: Mapping[int, Sequence[FrameTruth]], kinds: Mapping[str, Kind], summary: Summary
) -> Iterator[tuple[int, str, Fact]]:
    # A class that the drive never shows may not have been labelled in it.
    names = {thing.name for own in truths.values() for frame in own for thing in frame.things}
    classes = sorted(filter(is_askable, names))
    summary.classes |= names
    for number, frames in truths.items():
        for tag, kind in kinds.items():
            yield from ((number, tag, fact) for fact in kind(frames, classes))


def _parts_of_drives(clips: Sequence[Record]) -> Iterator[list[Record]]:
    """Groups the clips that a blind model cannot tell apart. Small groups are pooled."""
    keys: list[tuple] = [
        (len(clip.footage.files), clip.footage.cameras, clip.drive) for clip in clips
    ]
    for length in (2, 1):  # first without the drive, and then without the cameras too
        sizes = Counter(keys)
        keys = [key[:length] if sizes[key] < _LEAST_CLIPS else key for key in keys]
    groups = defaultdict(list)
    for key, clip in zip(keys, clips, strict=True):
        groups[key].append(clip)
    for own in groups.values():
        size = math.ceil(len(own) / math.ceil(len(own) / _CLIPS_AT_ONCE))
        yield from (own[start : start + size] for start in range(0, len(own), size))


def _matcher(questions: Collection[str]) -> Callable[[str, Sequence[str]], bool]:
    """Returns a test of whether a text about some classes is one of `questions`, for any class."""

    def plain(text: str) -> str:
        return ' '.join(re.findall(r'\w+', text.lower()))

    lines = '\n'.join(map(plain, questions))

    def is_avoided(text: str, names: Sequence[str]) -> bool:
        pattern = plain(text)
        for form in (plain(f'{Name(name):{form}}') for form in ('a', 's', '') for name in names):
            pattern = re.sub(rf'\b{form}\b', '*', pattern)
        return bool(re.search(f'(?m)^{pattern}$'.replace('*', r'\w+( \w+){0,2}'), lines))

    return is_avoided if questions else lambda text, names: False
