"""Compares an answer's words with a reference's."""

import re
from collections import Counter
from collections.abc import Sequence

from hopmm.evaluation.tokenizing import lacks_word_spaces, split_words
from hopmm.readers import Record
from hopmm.readers.choices import CHOICES, FINAL_PUNCTUATION
from hopmm.readers.rows import column_name

_LEADING_YES_OR_NO = re.compile(r'\W*(yes|no)\b(?![-/]\w)', re.IGNORECASE)  # not "no-entry"
_WORDS_IN_A_SENTENCE = 3


def is_correct(answer: str, references: Sequence[str]) -> bool:
    """Whether the answer equals a reference, ignoring case, spacing and final punctuation.

    A reference that is just yes or no is matched by the answer's leading word.
    """
    return any(is_exact(text, references) for text in (answer, _yes_or_no(answer) or answer))


def is_exact(answer: str, references: Sequence[str]) -> bool:
    return normalise(answer) in map(normalise, references)


def accuracy(answers: Sequence[str], references: Sequence[Sequence[str]]) -> float:
    """The percentage of correct answers."""
    correct = [is_correct(*pair) for pair in zip(answers, references, strict=True)]
    return 100 * sum(correct) / len(correct)


def token_f1(answer: str, references: Sequence[str]) -> float:
    """The F1 of the words that the answer shares with its closest reference, as in SQuAD.

    Two texts share nothing if one opens with yes and the other with no.
    """
    if is_correct(answer, references):
        return 1.0
    said, verdict = Counter(split_words(answer)), _yes_or_no(answer)
    agreeing = (text for text in references if {verdict, _yes_or_no(text)} != {'yes', 'no'})
    rights = map(Counter, map(split_words, agreeing))
    f1s = (2 * (said & own).total() / max(said.total() + own.total(), 1) for own in rights)
    return max(f1s, default=0.0)


def share_of_sentences(records: Sequence[Record]) -> float:
    """The fraction of the questions that are answered with a sentence, and have no choices."""

    def is_sentence(text: str) -> bool:
        return len(text.split()) >= _WORDS_IN_A_SENTENCE or lacks_word_spaces(text)

    is_open = [all(map(is_sentence, r.references)) and not has_choices(r) for r in records]
    return sum(is_open) / max(len(records), 1)


def has_choices(record: Record) -> bool:
    return any(column_name(key) == CHOICES and cell for key, cell in record.fields.items())


def normalise(text: str) -> str:
    return ' '.join(text.split()).rstrip(FINAL_PUNCTUATION).casefold()


def _yes_or_no(text: str) -> str | None:
    leading = _LEADING_YES_OR_NO.match(text)
    return leading[1].lower() if leading else None
