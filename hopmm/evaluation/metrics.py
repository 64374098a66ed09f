"""The built-in metrics by name, each as a function from `Answers` to a `Measurement`."""

from collections.abc import Callable, Sequence
from functools import partial

from hopmm.errors import UserError
from hopmm.evaluation.answers import Answers
from hopmm.evaluation.captions import Captions, require_meteor, require_spice
from hopmm.evaluation.choices import CHOICE_METRICS
from hopmm.evaluation.drivelm import measure_drivelm, require_drivelm_tags
from hopmm.evaluation.java import import_coco
from hopmm.evaluation.lingo_judge import MAX_TOKENS, LingoJudge
from hopmm.evaluation.llm_judge import PASS_MARK, LLMJudge
from hopmm.evaluation.measure import Measure, Measurement, Verdicts
from hopmm.evaluation.tokenizing import lacks_word_spaces
from hopmm.readers import Record

Metric = Callable[[Answers], Measurement]

_CAPTION_METRICS: dict[str, Callable[[Captions], Measure]] = {
    **{f'bleu_{order}': partial(Captions.bleu, order=order) for order in (1, 2, 3, 4)},
    'meteor': Captions.meteor,
    'rouge_l': Captions.rouge_l,
    'cider': Captions.cider,
    'spice': Captions.spice,
}
METRIC_NAMES = (
    *('accuracy', 'lingo_judge', *_CAPTION_METRICS, *CHOICE_METRICS),
    *('llm_judge', 'drivelm'),
)
_WORDS_IN_A_SENTENCE = 4


def prepare_metric(
    name: str, records: Sequence[Record], lingo_judge: str, llm_judge: LLMJudge | None
) -> Metric:
    """Loads what the metric needs, and refuses one that cannot run."""
    if name == 'accuracy':
        return partial(_measure_accuracy, has_judge=llm_judge is not None)
    if name == 'lingo_judge':
        return partial(_measure_with_lingo_judge, LingoJudge(lingo_judge))
    if name == 'llm_judge':
        if llm_judge is None:
            raise UserError(
                'llm_judge has no default endpoint; give --judge-url and --judge-model, '
                "or a QAMetric's judge_url and judge_model"
            )
        return partial(_measure_with_llm_judge, llm_judge)
    if name in CHOICE_METRICS:
        return partial(measure_choices, name)
    import_coco('bleu.bleu_scorer')
    if name == 'drivelm':
        require_drivelm_tags(records)
        return partial(measure_drivelm, judge=llm_judge)
    if name == 'meteor':
        require_meteor()
    if name == 'spice':
        require_spice()
    return partial(_measure_captions, name)


def measure_choices(name: str, answers: Answers) -> Measurement:
    if not any(answers.probabilities):
        raise UserError(f'{name} needs the probabilities of choices, and there are none')
    measure = CHOICE_METRICS[name](answers.probabilities, answers.references)
    return Measurement({name: measure}, answers.notes_on_choices)


def _measure_accuracy(answers: Answers, has_judge: bool) -> Measurement:
    rows = zip(answers.texts, answers.references, answers.probabilities, strict=True)
    sentences = sum(
        not has_choices and (_is_sentence(text) or all(map(_is_sentence, references)))
        for text, references, has_choices in rows
    )
    note = (
        f'accuracy is exact match, the wrong metric for sentences, and {sentences} of '
        f'{len(answers.texts)} rows have one as answer or reference'
    )
    note += '' if has_judge else '; an LLM can mark their meaning, with --judge-url'
    measure = Measure.share(answers.exact_matches)
    return Measurement({'accuracy': measure}, [note] * (2 * sentences > len(answers.texts)))


def _measure_with_lingo_judge(judge: LingoJudge, answers: Answers) -> Measurement:
    questions = [record.question for record in answers.records]
    logits, cut = judge.logits(questions, answers.references, answers.texts)
    correct = answers.unless_missing([logit > 0 for logit in logits])
    inputs = sum(map(len, answers.references))
    return Measurement(
        {'lingo_judge': Measure.share(correct)},
        [f'lingo_judge: {cut} of {inputs} inputs were cut at {MAX_TOKENS} tokens'],
        Verdicts('Lingo-Judge', correct),
    )


def _measure_with_llm_judge(judge: LLMJudge, answers: Answers) -> Measurement:
    marks = judge.mark(answers.records, answers.given)
    verdicts = Verdicts(
        f"the judge's mark, which passes at {PASS_MARK}",
        [mark >= PASS_MARK for mark in marks.values],
        [f'mark {mark:g}' for mark in marks.values],
    )
    measure = Measure.mean([mark / 100 for mark in marks.values])
    return Measurement({'llm_judge': measure}, [marks.note], verdicts, marks.details)


def _measure_captions(name: str, answers: Answers) -> Measurement:
    return Measurement({name: _CAPTION_METRICS[name](answers.captions)}, answers.notes_on_captions)


def _is_sentence(text: str) -> bool:
    return len(text.split()) >= _WORDS_IN_A_SENTENCE or lacks_word_spaces(text)
