"""What a kind of question states about a clip, and how balanced questions are drawn from that."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import wraps
from random import Random
from typing import NamedTuple

from inflection import pluralize

from hopmm.apis.questions.truth import FrameTruth
from hopmm.readers.choices import standard_form

_ALTERNATIVES = re.compile(r'\(([^()]*)\)')
_TAKES_AN = re.compile(r'(?i:[aei8]|o(?!ne\b)|u(?!ni|ti|[ -]))|[FHLMNRSX][A-Z]')
_IS_PLURAL = re.compile(r'[a-z]{2}[^\Wsuioa]s$')
_MASS_NOUNS = ('grass', 'terrain', 'vegetation', 'ground', 'debris', 'snow', 'water', 'traffic')
_MOST_CHOICES = 6
_ROUNDS = 3  # a kind that runs out of facts asks them again, in other wordings
_TRIES = 50  # for a wording that is not to be avoided


class Fact(NamedTuple):
    """A question in all its wordings, with its true answer for one clip.

    A question is asked only where clips of one drive differ in its answer. Those answers become its
    choices.

    Examples:
        >>> from random import Random
        >>> from hopmm.apis.questions import Fact
        >>> fact = Fact('(Do you see|Is there) {0:a}( anywhere|)?', 'Yes.', ('ambulance',))
        >>> fact.worded(Random(0), ['Yes.', 'No.'])
        'Is there an ambulance?'
    """

    wordings: str
    """The question, with alternatives as `(this|that|)`, which may be nested.

    `{0}` is the first of `names`, `{0:a}` adds its article, and `{0:s}` is its plural. `{choices}`
    lists the answers.
    """
    answer: str
    """The answer, such as `Yes.`."""
    names: tuple[str, ...] = ()
    """The classes or other words from the annotations. They are never read as a pattern."""
    is_open: bool = False
    """Whether the answer is free text, so that the question gets no choices."""

    def worded(self, random: Random, choices: Sequence[str]) -> str:
        """Draws one of the wordings."""
        text, count = self.wordings, 1
        while count:
            text, count = _ALTERNATIVES.subn(lambda group: random.choice(group[1].split('|')), text)
        *others, last = (each.rstrip('.').lower() for each in random.sample(choices, len(choices)))
        text = text.format(*map(Name, self.names), choices=f'{", ".join(others)} or {last}')
        return text[0].upper() + text[1:]


class Name(str):
    """A class's name, which `format` can give an article (`a`) or a plural (`s`)."""

    def __format__(self, form: str) -> str:
        if form and (self.endswith(_MASS_NOUNS) or _IS_PLURAL.search(self)):
            return 'any ' * (form == 'a') + self
        if form == 'a':
            return ('an ' if _TAKES_AN.match(self) else 'a ') + self
        return pluralize(self) if form == 's' and self.isascii() else str(self)


Kind = Callable[[Sequence[FrameTruth], Sequence[str]], Iterable[Fact]]
"""A kind of question. It takes a clip's frames, and the classes that are labelled in its drive."""


def in_every_frame(facts_of: Callable[[FrameTruth, Sequence[str]], Iterable[Fact]]) -> Kind:
    """Makes a kind of question from a function of one frame.

    A clip of several frames keeps the facts that hold in all of them. One of several cameras gets
    none, since its question would not say which is meant.

    Args:
        facts_of: Takes a frame and the labelled classes, and yields what is certain.

    Returns:
        The same function, of a clip's frames.
    """

    @wraps(facts_of)
    def kind(frames: Sequence[FrameTruth], classes: Sequence[str]) -> Iterator[Fact]:
        if len({frame.camera for frame in frames}) == 1:
            later = [set(facts_of(frame, classes)) for frame in frames[1:]]
            yield from (x for x in facts_of(frames[0], classes) if all(x in own for own in later))

    return kind


class Drawn(NamedTuple):
    clip: int
    tag: str
    text: str
    answer: str
    choices: tuple[str, ...]


def draw_questions(
    facts: Iterable[tuple[int, str, Fact]],
    wanted: float,
    random: Random,
    is_avoided: Callable[[str, Sequence[str]], bool],
) -> Iterator[Drawn]:
    """Yields about `wanted` questions, in sets with one wording and each of its answers once.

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
            yield from (Drawn(n, tag, text, answer, choices) for answer, n in chosen.items())
            asked.update(chosen.values())
            wanted -= len(chosen)
        if not topic.has_a_set:
            topics[tag].remove(topic)
        if not topics[tag] and rounds[tag] < _ROUNDS:
            topics[tag], rounds[tag] = topics_of(tag, again=True), rounds[tag] + 1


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
