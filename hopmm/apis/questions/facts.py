"""What a kind of question states about a clip, and how that is put into words."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import wraps
from random import Random
from typing import NamedTuple

from inflection import pluralize

from hopmm.apis.questions.truth import FrameTruth

_ALTERNATIVES = re.compile(r'\(([^()]*)\)')
_TAKES_AN = re.compile(r'(?i:[aei8]|o(?!ne\b)|u(?!ni|ti|[ -]))|[FHLMNRSX][A-Z]')
_IS_PLURAL = re.compile(r'[a-z]{2}[^\Wsuioa]s$')
_MASS_NOUNS = ('grass', 'terrain', 'vegetation', 'ground', 'debris', 'snow', 'water', 'traffic')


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
