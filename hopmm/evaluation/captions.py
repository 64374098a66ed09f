"""BLEU, METEOR, ROUGE-L, CIDEr and SPICE. pycocoevalcap does all matching and counting.

Its Java programs are run from here, since its own wrappers write into the package's folder, and
wait for ever when Java fails.
"""

import os
import re
import shutil
import subprocess
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from hopmm.errors import UserError, import_extra
from hopmm.evaluation.measure import Measure

_GET_JAVA = 'install one, as with: conda install -c conda-forge openjdk=11'
# An unclosed SGML tag would swallow the following texts. This line ends any such tag.
_ENDS_ANY_TAG = """"<"<'<'<"""
_WORD = re.compile(r"\w+(?=n't\b)|n't\b|'(?:s|re|ve|ll|d|m)\b|\d+(?:[.,:]\d+)+|\w+(?:[-/]\w+)*|\S")
_BRACKETS = dict(zip('()[]{}', ('-lrb-', '-rrb-', '-lsb-', '-rsb-', '-lcb-', '-rcb-'), strict=True))


class Captions:
    """Answers and their references, tokenized once for all the metrics."""

    def __init__(
        self,
        answers: Sequence[str],
        references: Sequence[Sequence[str]],
        tokenize: Callable[[Sequence[str]], list[str]],
    ) -> None:
        self.answers = tokenize(answers)
        flat = iter(tokenize([text for texts in references for text in texts]))
        self.references = [list(islice(flat, len(texts))) for texts in references]

    def bleu(self, order: int) -> Measure:
        def score(sums: np.ndarray) -> np.ndarray:
            # The small constants are pycocoevalcap's.
            precisions = (sums[..., 2:6] + 1e-15) / (sums[..., 6:] + 1e-9)
            ratio = (sums[..., 0] + 1e-15) / (sums[..., 1] + 1e-9)
            brevity = np.exp(np.minimum(1 - 1 / ratio, 0))
            return brevity * precisions[..., :order].prod(axis=-1) ** (1 / order)

        return Measure(lambda rows: self._bleu_counts[list(rows)], score)

    def rouge_l(self) -> Measure:
        rouge = _import_coco('rouge.rouge').Rouge()
        return Measure.mean([rouge.calc_score([answer], texts) for answer, texts in self._pairs()])

    def cider(self) -> Measure:
        @cache  # DriveLM's score asks for the same rows several times
        def values(rows: tuple[int, ...]) -> Sequence[float]:
            answers, references = self._by_row(rows)
            if not any(map(any, references.values())):  # no word to weigh
                return [0.0] * len(rows)
            return _import_coco('cider.cider').Cider().compute_score(references, answers)[1]

        return Measure.mean(lambda rows: values(tuple(rows)))

    def meteor(self) -> Measure:
        meteor = _import_coco('meteor.meteor')
        # METEOR splits its input at every bar, not only at three in a row.
        lines = [
            ' ||| '.join(text.replace('|', ' ') for text in ('SCORE', *texts, answer))
            for answer, texts in self._pairs()
        ]
        options = ['-jar', meteor.METEOR_JAR, '-', '-', '-stdio', '-l', 'en', '-norm']
        counts = np.array(
            [line.split() for line in _pipe_through_java(meteor, options, lines)], float
        )
        # As in METEOR's own corpus score, a complete match in one chunk adds no fragmentation.
        is_whole = (counts[:, 21:23] == counts[:, :2]).all(axis=1) & (counts[:, 20] == 1)
        counts[is_whole, 20] = 0
        return Measure(lambda rows: counts[list(rows)], _meteor_score)

    def spice(self) -> Measure:
        answers, references = self._by_row(range(len(self.answers)))
        try:
            _, scores = _import_coco('spice.spice').Spice().compute_score(references, answers)
        except subprocess.CalledProcessError as error:
            raise UserError("SPICE failed; Java's message is above") from error
        return Measure.mean([float(np.nan_to_num(score['All']['f'])) for score in scores])

    @cached_property
    def _bleu_counts(self) -> np.ndarray:
        """Each row's answer and reference lengths, then its matched and total n-gram counts."""
        bleu = _import_coco('bleu.bleu_scorer')
        cooked = (bleu.cook_test(a, bleu.cook_refs(texts), 'closest') for a, texts in self._pairs())
        counts = [[c['testlen'], c['reflen'], *c['correct'], *c['guess']] for c in cooked]
        return np.reshape(counts, (-1, 10))

    def _pairs(self) -> list[tuple[str, list[str]]]:
        return list(zip(self.answers, self.references, strict=True))

    def _by_row(self, rows: Sequence[int]) -> tuple[dict[int, list[str]], dict[int, list[str]]]:
        return {r: [self.answers[r]] for r in rows}, {r: self.references[r] for r in rows}


def require_tools(metric: str) -> None:
    """Refuses a metric whose package, Java or models are missing."""
    _import_coco('bleu.bleu_scorer')
    if metric == 'meteor' and java_version() is None:
        raise UserError(f'meteor needs Java on the PATH; {_GET_JAVA}')
    if metric == 'spice':
        _require_spice()


def tokenize_with_java(texts: Sequence[str]) -> list[str]:
    """Stanford's PTB tokenizer, with pycocoevalcap's options and list of punctuation."""
    ptb = _import_coco('tokenizer.ptbtokenizer')
    program = ['-cp', ptb.STANFORD_CORENLP_3_4_1_JAR, 'edu.stanford.nlp.process.PTBTokenizer']
    lines: list[str] = []
    places = []
    for text in texts:
        places.append(len(lines))
        lines.append(' '.join(text.split()))  # it takes \r and other separators as line ends
        if '<' in text:
            lines.append(_ENDS_ANY_TAG)
    tokenized = _pipe_through_java(ptb, [*program, '-preserveLines', '-lowerCase'], lines)
    return [_without_punctuation(tokenized[place].rstrip().split(' ')) for place in places]


def tokenize_with_python(texts: Sequence[str]) -> list[str]:
    """Agrees with the PTB tokenizer on plain sentences, and not on markup or abbreviations."""
    plain = (text.lower().replace('\u2019', "'").replace('"', ' ') for text in texts)
    return [_without_punctuation([_BRACKETS.get(w, w) for w in _WORD.findall(t)]) for t in plain]


def java_version() -> int | None:
    """None without a Java that runs; macOS has a `java` that only says how to get one."""
    program = shutil.which('java')
    return None if program is None else _version_of(program)


def _require_spice() -> None:
    folder = Path(_import_coco('spice.spice').__file__).parent
    version, lacks = java_version(), []
    if version is None or not 8 <= version <= 14:
        found = 'none' if version is None else f'Java {version}'
        lacks.append(f'Java 8 to 14 first on the PATH (found {found}; {_GET_JAVA})')
    jars = [folder / 'lib' / f'stanford-corenlp-3.6.0{part}.jar' for part in ('', '-models')]
    if not all(jar.is_file() for jar in jars):
        lacks.append('CoreNLP 3.6.0 (python -m pycocoevalcap.spice.get_stanford_models gets it)')
    if not os.access(folder, os.W_OK):
        lacks.append(f'the right to write in {folder}')
    if lacks:
        raise UserError(f'spice lacks {" and ".join(lacks)}')


def _import_coco(module: str) -> Any:
    return import_extra(
        f'pycocoevalcap.{module}', 'captions', 'BLEU, METEOR, ROUGE, CIDEr or SPICE'
    )


def _pipe_through_java(module: Any, arguments: Sequence[str], lines: Sequence[str]) -> list[str]:
    """Runs in the folder of pycocoevalcap's `module`, and gives a line for each line."""
    if not lines:
        return []
    done = subprocess.run(
        ['java', '-Xmx2G', '-Dfile.encoding=UTF-8', '-Duser.language=en', *arguments],
        cwd=Path(module.__file__).parent,
        input=''.join(f'{line}\n' for line in lines),
        capture_output=True,
        encoding='utf-8',
        errors='replace',
    )
    if done.returncode:
        cause = ' '.join((done.stderr or done.stdout).split())
        raise UserError(f'Java failed in {module.__name__}: {cause:.300}')
    replies = done.stdout.removesuffix('\n').split('\n')
    if len(replies) != len(lines):
        raise UserError(f'{module.__name__} gave {len(replies)} lines for {len(lines)}')
    return replies


def _meteor_score(sums: np.ndarray) -> np.ndarray:
    """METEOR 1.5 for English, from its own counts. Pairs are (answer, reference).

    0-1 words; 2-3 function words; 4-19 for each kind of match, content and function words;
    20 chunks; 21-22 matched words.
    """
    alpha, beta, gamma, delta, kinds = 0.85, 0.2, 0.6, 0.75, [1.0, 0.6, 0.8, 0.6]
    matches = sums[..., 4:20].reshape(*sums.shape[:-1], 4, 2, 2)
    matched = np.einsum('...kws,k,w->...s', matches, kinds, [delta, 1 - delta])
    lengths = delta * (sums[..., :2] - sums[..., 2:4]) + (1 - delta) * sums[..., 2:4]
    with np.errstate(invalid='ignore', divide='ignore'):
        precision, recall = np.moveaxis(matched / lengths, -1, 0)
        mean = precision * recall / (alpha * precision + (1 - alpha) * recall)
        fragmentation = sums[..., 20] / sums[..., 21:23].mean(axis=-1)
    return np.nan_to_num(mean * (1 - gamma * fragmentation**beta))


def _without_punctuation(words: list[str]) -> str:
    punctuation = _import_coco('tokenizer.ptbtokenizer').PUNCTUATIONS
    return ' '.join(word for word in words if word not in punctuation)


@cache
def _version_of(program: str) -> int | None:
    report = subprocess.run([program, '-version'], capture_output=True, text=True, errors='replace')
    match = re.search(r'version "(?:1\.)?(\d+)', report.stderr)
    return int(match[1]) if match else None
