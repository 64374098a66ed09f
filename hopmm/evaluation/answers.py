"""One model's answers, with what several metrics derive from them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest

from hopmm.evaluation.accuracy import has_choices, is_correct, is_exact, lacks_word_spaces
from hopmm.evaluation.captions import (
    Captions,
    java_version,
    tokenize_with_java,
    tokenize_with_python,
)
from hopmm.evaluation.choices import Probabilities, notes_on_choices
from hopmm.readers import Record


@dataclass
class Answers:
    """One model's answers with their records, which is the input of every built-in metric.

    A metric in `QA_METRICS` is not given this object. It is called with `texts` and `records`.

    Examples:
        >>> from hopmm.evaluation.answers import Answers
        >>> from hopmm.readers import read_records
        >>> records = read_records('test.jsonl')[:2]
        >>> answers = Answers(records, [records[0].references[0], None])
        >>> answers.exact_matches
        [True, False]
    """

    records: Sequence[Record]
    """The questions and their references."""
    given: Sequence[str | None]
    """The answer to each record. None is a missing answer, which always counts as wrong."""
    probabilities: Probabilities = ()
    """For each record, the probability of each choice, or None if the question has no choices."""

    @cached_property
    def texts(self) -> list[str]:
        """The answers, with `''` in place of each missing one."""
        return [text or '' for text in self.given]

    @cached_property
    def references(self) -> list[Sequence[str]]:
        """The correct answers of each record."""
        return [record.references for record in self.records]

    @cached_property
    def exact_matches(self) -> list[bool]:
        """Whether each answer `is_correct`. A choice, such as "No entry.", must match whole."""
        matches = []
        for text, record, chances in zip_longest(self.texts, self.records, self.probabilities):
            is_match = is_exact if chances or has_choices(record) else is_correct
            matches.append(is_match(text, record.references))
        return self.unless_missing(matches)

    @cached_property
    def notes_on_choices(self) -> list[str]:
        return notes_on_choices(self.probabilities, self.records)

    @cached_property
    def captions(self) -> Captions:
        tokenize = tokenize_with_java if java_version() else tokenize_with_python
        return Captions(self.texts, self.references, tokenize)

    @cached_property
    def notes_on_captions(self) -> list[str]:
        notes = []
        if java_version() is None:
            notes.append('no Java: a Python tokenizer stood in, so scores may differ slightly')
        rows = zip(self.texts, self.references, strict=True)
        if unspaced := sum(any(map(lacks_word_spaces, (text, *own))) for text, own in rows):
            notes.append(
                f'caption metrics need spaces between words, and {unspaced} of {len(self.texts)} '
                'samples have text without them; segment the answers and the references'
            )
        return notes

    def select(self, rows: Sequence[int]) -> 'Answers':
        """Takes a subset of the rows.

        Args:
            rows: The indices of the rows to keep.

        Returns:
            Those rows' answers and records, without their probabilities.
        """
        return Answers([self.records[row] for row in rows], [self.given[row] for row in rows])

    def unless_missing(self, correct: Sequence[bool]) -> list[bool]:
        """Marks the missing answers as wrong.

        Args:
            correct: Whether each answer is right, as a metric or a judge sees it.

        Returns:
            The same values, but False wherever the answer is missing.
        """
        return [text is not None and right for text, right in zip(self.given, correct, strict=True)]
