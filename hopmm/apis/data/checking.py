"""What `hopmm data check` reports."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from hopmm.apis.data.inventory import Inventory
from hopmm.errors import UserError, some_of
from hopmm.evaluation.accuracy import normalise
from hopmm.media import VideoSampling
from hopmm.media.decoding import outline_footage
from hopmm.readers import Record, RecordFile
from hopmm.readers.groups import group_of

_WORD_OR_MARK = re.compile(r'\w+|[^\w\s]')
_COMMON_WORDING = 5  # occurrences; a rarer question would be "guessed" from its own answer
_COUNTS = ('samples', 'conversations', 'text_only', 'clips', 'drives', 'images', 'videos')


def check_data(
    file: RecordFile, against: RecordFile | None = None, model: Any = None, decode: bool = True
) -> dict[str, Any]:
    """A JSON-able report. With a `HoP` as `model`, it counts that model's tokens."""
    sampling = VideoSampling() if model is None else model.video
    inventory = Inventory(file, sampling, decode, model)
    records, problems = inventory.records, list(map(str, inventory.problems))
    clips = {record.footage for record in records}
    answers = Counter(record.references[0] for record in records if record.references)
    asked = {(r.footage, r.question) for r in records if r.footage.files}
    repeats = sum(bool(record.footage.files) for record in records) - len(asked)
    notes = file.notes + Counter({'questions repeated about the same frames': repeats})
    report: dict[str, Any] = {
        'file': str(file.path),
        'format': file.format,
        'samples': len(records),
        'conversations': sum(record.follows is None for record in records),
        'text_only': sum(not record.footage.files for record in records),
        'clips': len({record.clip_key for record in records if record.footage.files}),
        'drives': len({record.drive for record in records} - {None}),
        'images': len({image for clip in clips for image in clip.images}),
        'videos': len({clip.video for clip in clips} - {None}),
        'other_columns': sorted({str(key) for record in records for key in record.fields}),
        'tags': dict(Counter(record.tag for record in records if record.tag).most_common()),
        'findings': dict(inventory.labels.most_common()),
        'tokens': _token_lengths(records, model),
        'commonest_answers': dict(answers.most_common(5)),
        'blind_accuracy': _blind_accuracy(records),
        'notes': [f'{count} {note}' for note, count in notes.items()],
    }
    for kind, files in inventory.media_notes.items():
        report['notes'].append(f'{len(files)} {kind}: {some_of(files)}')
    if model is not None:
        readable = [record for record in records if record.footage in inventory.frames]
        report['tokens']['sample'], too_long = _sample_lengths(readable, model)
        problems += too_long
        if model.encoder.view.follows_frame_size:
            report['notes'].append(
                'sample lengths are lower bounds, since they take each frame as a small one'
            )
    if against is not None:
        other = Inventory(against, sampling, decode)
        leaks = list(_find_leaks(inventory, other))
        kinds = ('frame', 'clip', 'video', 'drive')
        report['leakage'] = {f'{k}s': [name for kind, name, _ in leaks if kind == k] for k in kinds}
        problems += [message for _, _, message in leaks]
        if other.problems:
            count, first = len(other.problems), other.problems[0]
            problems.append(
                f'{first} (the first of {count} problems there, which may hide leakage)'
            )
    return {**report, 'problems': problems}


def describe(report: Mapping[str, Any]) -> str:
    """Words a report. Its problems come first, so that the summary stays on the screen."""
    counts = {name: report[name] for name in _COUNTS if report[name] or name == 'samples'}
    if counts.get('conversations') == report['samples']:
        del counts['conversations']
    tokens, blind = dict(report['tokens']), report['blind_accuracy']
    unit = tokens.pop('unit')
    facts = {
        'File': f'{report["file"]} ({report["format"]})',
        'Counts': ', '.join(f'{count} {name.replace("_", " ")}' for name, count in counts.items()),
        'Other columns': ', '.join(report['other_columns']),
        'Tags': _listed(report['tags']),
        'Findings': _listed(report['findings']),
        'Token lengths': f'in {unit}',
        **{f'  {name}': _listed(spread or {}) for name, spread in tokens.items()},
        'Commonest answers': _listed(
            {_quoted(answer): count for answer, count in report['commonest_answers'].items()}
        ),
        'Blind accuracy': '' if blind is None else f'{blind:.1f}% without looking at the frames',
        **{
            f'Shared {kind}': some_of(names) or 'none'
            for kind, names in report.get('leakage', {}).items()
        },
        'Notes': '; '.join(report['notes']),
        'Problems': f'{len(report["problems"])}, listed above' if report['problems'] else 'none',
    }
    summary = [f'{name:<19}{fact}' for name, fact in facts.items() if fact]
    return '\n'.join([*report['problems'], *[''] * bool(report['problems']), *summary])


def _blind_accuracy(records: Sequence[Record]) -> float | None:
    """Returns the accuracy of a baseline that never sees the frames.

    It gives each frequent question its commonest answer, and all rare questions their commonest.
    """
    choices = [(r.question, set(map(normalise, r.references))) for r in records if r.references]
    if not choices:
        return None
    wordings = Counter(question for question, _ in choices)
    right: dict[str | None, Counter[str]] = defaultdict(Counter)
    for question, answers in choices:
        right[question if wordings[question] >= _COMMON_WORDING else None].update(answers)
    return 100 * sum(max(counts.values()) for counts in right.values()) / len(choices)


def _find_leaks(here: Inventory, there: Inventory) -> Iterator[tuple[str, str, str]]:
    """Yields the kind and the name of each thing that both files have, and a message about it."""
    real_path = cache(lambda video: video and os.path.realpath(video))
    keys: dict[str, Callable[[Inventory, Record], Iterable[Any]]] = {
        'drive': lambda _, record: [group_of(record)[0] == 'drive' and record.drive],
        'clip': lambda _, record: [record.clip],
        'video': lambda _, record: [real_path(record.footage.video)],
        'frame': lambda side, record: side.frames.get(record.footage, ()),
    }
    for kind, keys_of in keys.items():
        first_here, first_there = (
            {key: row for row in reversed(side.records) for key in keys_of(side, row) if key}
            for side in (here, there)
        )
        for key in filter(first_there.__contains__, reversed(first_here)):
            name, clip = key, first_here[key].footage
            if kind == 'frame':
                position = here.frames[clip].index(key)
                name = f'{position + 1} of {clip.video}' if clip.video else clip.images[position]
            cause = f'leakage: the {kind} {name} is also in {first_there[key].origin}'
            yield kind, name, f'{first_here[key].origin}: {cause}'


def _token_lengths(records: Sequence[Record], model: Any) -> dict[str, Any]:
    tokenize = _WORD_OR_MARK.findall if model is None else model.llm.tokenize
    return {
        'unit': 'words and punctuation marks' if model is None else "the model's tokens",
        'question': _spread(len(tokenize(record.question)) for record in records),
        'answer': _spread(len(tokenize(text)) for r in records for text in r.references),
    }


def _sample_lengths(records: Sequence[Record], model: Any) -> tuple[dict | None, list[str]]:
    """Returns statistics of the samples' token counts, and a message for each that is refused."""
    from hopmm.datasets.dataset import to_sample
    from hopmm.models.hints.columns import check_cells, column_words

    hints = column_words(model)
    lengths, too_long, frame_lengths = [], [], dict[Hashable, int]()
    for record in records:
        frames = outline_footage(record.footage, model.video)
        sample = to_sample({**record._asdict(), 'frames': frames})
        try:
            check_cells(hints, [sample])
            prompt = model.measure(sample, bool(record.references), frame_lengths)
            lengths.append(len(prompt.ids) + len(prompt.answer))
            model.llm.check_length(sample, prompt, 0 if prompt.answer else model.max_new_tokens)
        except UserError as error:
            too_long.append(str(error))
    return _spread(lengths), too_long


def _spread(lengths: Iterable[int]) -> dict[str, int] | None:
    values = np.fromiter(lengths, int)
    if not values.size:
        return None
    marks = np.percentile(values, [0, 50, 99, 100], method='higher').tolist()
    return dict(zip(('min', 'median', 'p99', 'max'), marks, strict=True))


def _listed(numbers: Mapping[str, int]) -> str:
    return ', '.join(f'{name} {number}' for name, number in numbers.items())


def _quoted(text: str) -> str:
    return repr(text if len(text) <= 40 else f'{text[:37]}...')
