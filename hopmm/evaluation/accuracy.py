"""Compares an answer's words with a reference's."""

import re
import string
from collections import Counter
from collections.abc import Sequence

from hopmm.readers import Record
from hopmm.readers.choices import CHOICES, FINAL_PUNCTUATION
from hopmm.readers.rows import column_name

_LEADING_YES_OR_NO = re.compile(r'\W*(yes|no)\b(?![-/]\w)', re.IGNORECASE)  # not "no-entry"
_WORDS_IN_A_SENTENCE = 3
_PUNCTUATION = string.punctuation + '\u2026\u201c\u201d\u3001\u3002\uff01\uff0c\uff1f'
# Scripts that are written without spaces, and a length that few single words reach in each.
_UNSPACED_SCRIPTS = {
    '[\u3040-\u30ff\u3400-\u9fff\uff66-\uff9f\U00020000-\U0003ffff]': 4,  # Chinese, Japanese
    '[\u0e00-\u109f\u1780-\u17ff]': 10,  # Thai, Lao, Tibetan, Burmese, Khmer
}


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
    said, verdict = Counter(_split_words(answer)), _yes_or_no(answer)
    agreeing = (text for text in references if {verdict, _yes_or_no(text)} != {'yes', 'no'})
    rights = map(Counter, map(_split_words, agreeing))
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


def lacks_word_spaces(text: str) -> bool:
    """Whether the text is in a script without spaces and has not been segmented into words."""
    for letter, length in _UNSPACED_SCRIPTS.items():
        has_spaces = re.search(rf'{letter}\s+{letter}', text)  # perhaps only between clauses
        if re.search(f'{letter}{{{2 * length if has_spaces else length}}}', text):
            return True
    return False


def _split_words(text: str) -> list[str]:
    """Splits text into lower-case words. In a script without spaces, each letter counts as one."""
    spaced = re.sub('|'.join(_UNSPACED_SCRIPTS), r' \g<0> ', text.casefold())
    return [word for each in spaced.split() if (word := each.strip(_PUNCTUATION))]


def _yes_or_no(text: str) -> str | None:
    leading = _LEADING_YES_OR_NO.match(text)
    return leading[1].lower() if leading else None
