"""Chooses the windows that are most worth a person's time, and their order."""

import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from itertools import cycle, islice, zip_longest

from hopmm.labelling.corrections import Label

QUEUE_LENGTH = 300
# Confident windows show confident mistakes, and keep training from unlearning the clear cases.
_TURNS = ('unsure', 'sure', 'unsure')


def review_queue(labels: Iterable[Label]) -> list[Label]:
    """Takes turns over the questions, over each one's answers, and over their videos.

    The start of the queue is therefore as balanced as the whole, wherever a person stops.
    """
    questions = _grouped((each for each in labels if not each.is_checked), lambda x: x.question)
    turns = [
        _in_turns(map(_order_for_one_answer, _grouped(own, lambda x: x.choices and x.answer)))
        for own in questions
    ]
    return list(islice(_in_turns(turns), QUEUE_LENGTH))


def _order_for_one_answer(labels: list[Label]) -> Iterator[Label]:
    videos = [sorted(own, key=_confidence) for own in _grouped(labels, _video_of)]
    sources = {
        'unsure': _in_turns(videos),
        'sure': _in_turns(map(reversed, videos), surest_first=True),
    }
    taken: set[str] = set()
    for turn in islice(cycle(_TURNS), len(labels)):
        label = next(each for each in sources[turn] if each.id not in taken)
        taken.add(label.id)
        yield label


def _in_turns(lists: Iterable[Iterable[Label]], surest_first: bool = False) -> Iterator[Label]:
    """Yields one of each list, the least sure first, and then a second of each."""
    for turn in zip_longest(*lists):
        yield from sorted(filter(None, turn), key=_confidence, reverse=surest_first)


def _grouped(labels: Iterable[Label], key: Callable[[Label], Hashable]) -> list[list[Label]]:
    groups: dict[Hashable, list[Label]] = defaultdict(list)
    for label in labels:
        groups[key(label)].append(label)
    return list(groups.values())


def _confidence(label: Label) -> tuple[float, str]:
    """Ids are hashes, so windows without a confidence come in no order of time."""
    return label.confidence or 0.0, label.id


def _video_of(label: Label) -> Hashable:
    """An image counts with its drive, or else with its folder."""
    file = next(iter(label.footage.files), '')
    is_own_drive = not label.drive or file.endswith(label.drive)
    return label.footage.video or (os.path.dirname(file) if is_own_drive else label.drive)
