from collections.abc import Sequence

# Only what ends a sentence: "50%" is not "50".
_FINAL_PUNCTUATION = ' .,;:!?\u2026\u3002\uff01\uff1f'


def is_correct(answer: str, references: Sequence[str]) -> bool:
    """Whether the answer equals a reference, ignoring case, spacing and final punctuation."""
    return normalise(answer) in map(normalise, references)


def accuracy(answers: Sequence[str], references: Sequence[Sequence[str]]) -> float:
    """The percentage of correct answers."""
    correct = [is_correct(*pair) for pair in zip(answers, references, strict=True)]
    return 100 * sum(correct) / len(correct)


def normalise(text: str) -> str:
    return ' '.join(text.split()).rstrip(_FINAL_PUNCTUATION).casefold()
