"""BLEU, METEOR, ROUGE-L, CIDEr and SPICE. pycocoevalcap does all matching and counting."""

import os
import subprocess
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from itertools import islice
from pathlib import Path

import numpy as np

from hopmm.errors import UserError
from hopmm.evaluation.java import import_coco, java_version, pipe_through_java
from hopmm.evaluation.measure import Measure

_GET_JAVA = 'install one, as with: conda install -c conda-forge openjdk=11'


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
        rouge = import_coco('rouge.rouge').Rouge()
        return Measure.mean([rouge.calc_score([answer], texts) for answer, texts in self._pairs()])

    def cider(self) -> Measure:
        @cache  # DriveLM's score asks for the same rows several times
        def values(rows: tuple[int, ...]) -> Sequence[float]:
            answers, references = self._by_row(rows)
            if not any(map(any, references.values())):  # no word to weigh
                return [0.0] * len(rows)
            return import_coco('cider.cider').Cider().compute_score(references, answers)[1]

        return Measure.mean(lambda rows: values(tuple(rows)))

    def meteor(self) -> Measure:
        meteor = import_coco('meteor.meteor')
        # METEOR splits its input at every bar, not only at three in a row.
        lines = [
            ' ||| '.join(text.replace('|', ' ') for text in ('SCORE', *texts, answer))
            for answer, texts in self._pairs()
        ]
        options = ['-jar', meteor.METEOR_JAR, '-', '-', '-stdio', '-l', 'en', '-norm']
        counts = np.array(
            [line.split() for line in pipe_through_java(meteor, options, lines)], float
        )
        # As in METEOR's own corpus score, a complete match in one chunk adds no fragmentation.
        is_whole = (counts[:, 21:23] == counts[:, :2]).all(axis=1) & (counts[:, 20] == 1)
        counts[is_whole, 20] = 0
        return Measure(lambda rows: counts[list(rows)], _meteor_score)

    def spice(self) -> Measure:
        answers, references = self._by_row(range(len(self.answers)))
        try:
            _, scores = import_coco('spice.spice').Spice().compute_score(references, answers)
        except subprocess.CalledProcessError as error:
            raise UserError("SPICE failed; Java's message is above") from error
        return Measure.mean([float(np.nan_to_num(score['All']['f'])) for score in scores])

    @cached_property
    def _bleu_counts(self) -> np.ndarray:
        """Each row's answer and reference lengths, then its matched and total n-gram counts."""
        bleu = import_coco('bleu.bleu_scorer')
        cooked = (bleu.cook_test(a, bleu.cook_refs(texts), 'closest') for a, texts in self._pairs())
        counts = [[c['testlen'], c['reflen'], *c['correct'], *c['guess']] for c in cooked]
        return np.reshape(counts, (-1, 10))

    def _pairs(self) -> list[tuple[str, list[str]]]:
        return list(zip(self.answers, self.references, strict=True))

    def _by_row(self, rows: Sequence[int]) -> tuple[dict[int, list[str]], dict[int, list[str]]]:
        return {r: [self.answers[r]] for r in rows}, {r: self.references[r] for r in rows}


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


def require_meteor() -> None:
    if java_version() is None:
        raise UserError(f'meteor needs Java on the PATH; {_GET_JAVA}')


def require_spice() -> None:
    folder = Path(import_coco('spice.spice').__file__).parent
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
