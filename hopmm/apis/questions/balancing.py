"""Draws questions in sets that share one wording, and have each of their answers once."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from random import Random
from typing import NamedTuple

from hopmm.apis.questions.facts import Fact
from hopmm.readers.choices import standard_form

_MOST_CHOICES = 6
_ROUNDS = 3  # a kind that runs out of facts asks them again, in other wordings
_TRIES = 50  # for a wording that is not to be avoided


class Question(NamedTuple):
    clip: int
    tag: str
    text: str
    answer: str
    choices: tuple[str, ...]


class _Topic:
    """One question, and the clips that it has not yet been asked of, by their answer."""

    def __init__(self, fact: Fact, clips: dict[str, list[int]], random: Random) -> None:
        self.fact = fact
        spellings = {standard_form(answer): answer for answer in clips}  # a table tells no others
        answers = sorted(spellings.values(), key=lambda answer: -len(clips[answer]))
        if fact.is_open:  # each answer once, so that none is worth guessing
            self.clips = {answer: [random.choice(clips[answer])] for answer in answers}
            return
        # A rare answer would limit the others to as few questions as it has itself.
        sizes = range(min(len(answers), _MOST_CHOICES), 0, -1)
        size = max(sizes, key=lambda n: (n > 1) * n * len(clips[answers[n - 1]]))
        self.clips = {x: random.sample(clips[x], len(clips[x])) for x in sorted(answers[:size])}

    @property
    def has_a_set(self) -> bool:
        return len(self.clips) > 1 and all(self.clips.values())

    def take_set(self, asked: Counter[int], random: Random) -> dict[str, int]:
        """Returns a clip for each answer, and prefers those that have few questions."""
        if self.fact.is_open:
            answers = random.sample(list(self.clips), min(len(self.clips), _MOST_CHOICES))
            return {answer: self.clips.pop(answer)[0] for answer in answers}
        for clips in self.clips.values():
            clips[-4:] = sorted(clips[-4:], key=lambda clip: -asked[clip])
        return {answer: clips.pop() for answer, clips in self.clips.items()}


def draw_questions(
    facts: Iterable[tuple[int, str, Fact]],
    wanted: float,
    random: Random,
    is_avoided: Callable[[str, Sequence[str]], bool],
) -> Iterator[Question]:
    """Yields about `wanted` questions, or as many as can be balanced.

    Args:
        facts: Each fact, after the number of its clip and the name of its kind.
    """
    clips: dict[tuple[str, Fact], dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for clip, tag, fact in facts:
        clips[tag, Fact(fact.wordings, '', fact.names, fact.is_open)][fact.answer].append(clip)

    def topics_of(kind: str, again: bool) -> list[_Topic]:
        own = (_Topic(fact, x, random) for (tag, fact), x in clips.items() if tag == kind)
        return [topic for topic in own if topic.has_a_set and not (again and topic.fact.is_open)]

    rounds = dict.fromkeys((tag for tag, _ in clips), 1)
    topics = {tag: topics_of(tag, again=False) for tag in rounds}
    asked = Counter[int]()
    while wanted > 0 and any(topics.values()):
        # A kind with many topics gets more questions, but does not crowd out the others.
        (tag,) = random.choices(list(topics), [math.sqrt(len(own)) for own in topics.values()])
        topic = random.choice(topics[tag])
        chosen = topic.take_set(asked, random)
        choices = () if topic.fact.is_open else tuple(chosen)
        drawn = (topic.fact.worded(random, list(chosen)) for _ in range(_TRIES))
        if text := next((each for each in drawn if not is_avoided(each, topic.fact.names)), None):
            yield from (Question(n, tag, text, answer, choices) for answer, n in chosen.items())
            asked.update(chosen.values())
            wanted -= len(chosen)
        if not topic.has_a_set:
            topics[tag].remove(topic)
        if not topics[tag] and rounds[tag] < _ROUNDS:
            topics[tag], rounds[tag] = topics_of(tag, again=True), rounds[tag] + 1
