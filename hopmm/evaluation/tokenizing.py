"""Text as the caption metrics take it: lower-case words with spaces between, and no punctuation."""

import re
import string
from collections.abc import Sequence

from hopmm.evaluation.java import import_coco, pipe_through_java

# An unclosed SGML tag would swallow the following texts. This line ends any such tag.
_ENDS_ANY_TAG = """"<"<'<'<"""
_WORD = re.compile(r"\w+(?=n't\b)|n't\b|'(?:s|re|ve|ll|d|m)\b|\d+(?:[.,:]\d+)+|\w+(?:[-/]\w+)*|\S")
_BRACKETS = dict(zip('()[]{}', ('-lrb-', '-rrb-', '-lsb-', '-rsb-', '-lcb-', '-rcb-'), strict=True))
_PUNCTUATION = string.punctuation + '\u2026\u201c\u201d\u3001\u3002\uff01\uff0c\uff1f'
# Scripts that are written without spaces, and a length that few single words reach in each.
_UNSPACED_SCRIPTS = {
    '[\u3040-\u30ff\u3400-\u9fff\uff66-\uff9f\U00020000-\U0003ffff]': 4,  # Chinese, Japanese
    '[\u0e00-\u109f\u1780-\u17ff]': 10,  # Thai, Lao, Tibetan, Burmese, Khmer
}


def lacks_word_spaces(text: str) -> bool:
    """Whether the text is in a script without spaces and has not been segmented into words."""
    for letter, length in _UNSPACED_SCRIPTS.items():
        has_spaces = re.search(rf'{letter}\s+{letter}', text)  # perhaps only between clauses
        if re.search(f'{letter}{{{2 * length if has_spaces else length}}}', text):
            return True
    return False


def split_words(text: str) -> list[str]:
    """Splits text into lower-case words. In a script without spaces, each letter counts as one."""
    spaced = re.sub('|'.join(_UNSPACED_SCRIPTS), r' \g<0> ', text.casefold())
    return [word for each in spaced.split() if (word := each.strip(_PUNCTUATION))]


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
