"""Text as the caption metrics take it: lower-case words with spaces between, and no punctuation."""

import re
from collections.abc import Sequence

from hopmm.evaluation.java import import_coco, pipe_through_java

# An SGML tag left open would swallow the next texts. No tag can run through this line.
_ENDS_ANY_TAG = """"<"<'<'<"""
_WORD = re.compile(r"\w+(?=n't\b)|n't\b|'(?:s|re|ve|ll|d|m)\b|\d+(?:[.,:]\d+)+|\w+(?:[-/]\w+)*|\S")
_BRACKETS = dict(zip('()[]{}', ('-lrb-', '-rrb-', '-lsb-', '-rsb-', '-lcb-', '-rcb-'), strict=True))


def tokenize_with_java(texts: Sequence[str]) -> list[str]:
    """Stanford's PTB tokenizer, with pycocoevalcap's options and list of punctuation."""
    ptb = import_coco('tokenizer.ptbtokenizer')
    program = ['-cp', ptb.STANFORD_CORENLP_3_4_1_JAR, 'edu.stanford.nlp.process.PTBTokenizer']
    lines: list[str] = []
    places = []
    for text in texts:
        places.append(len(lines))
        lines.append(' '.join(text.split()))  # it takes \r and other separators as line ends
        if '<' in text:
            lines.append(_ENDS_ANY_TAG)
    tokenized = pipe_through_java(ptb, [*program, '-preserveLines', '-lowerCase'], lines)
    return [_without_punctuation(tokenized[place].rstrip().split(' ')) for place in places]


def tokenize_with_python(texts: Sequence[str]) -> list[str]:
    """Agrees with the PTB tokenizer on plain sentences, and not on markup or abbreviations."""
    plain = (text.lower().replace('\u2019', "'").replace('"', ' ') for text in texts)
    return [_without_punctuation([_BRACKETS.get(w, w) for w in _WORD.findall(t)]) for t in plain]


def _without_punctuation(words: list[str]) -> str:
    punctuation = import_coco('tokenizer.ptbtokenizer').PUNCTUATIONS
    return ' '.join(word for word in words if word not in punctuation)
