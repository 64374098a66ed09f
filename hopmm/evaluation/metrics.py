"""The built-in metrics by name, each as a function from `Answers` to a `Measurement`."""

from collections.abc import Callable, Sequence
from functools import partial

from hopmm.errors import UserError
from hopmm.evaluation.accuracy import token_f1
from hopmm.evaluation.answers import Answers
from hopmm.evaluation.captions import Captions, require_meteor, require_spice
from hopmm.evaluation.choices import CHOICE_METRICS
from hopmm.evaluation.drivelm import measure_drivelm, require_drivelm_tags
from hopmm.evaluation.java import import_coco
from hopmm.evaluation.lingo_judge import MAX_TOKENS, LingoJudge
from hopmm.evaluation.llm_judge import PASS_MARK, LLMJudge
from hopmm.evaluation.measure import Measure, Measurement, Verdicts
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
    *('accuracy', 'token_f1', 'lingo_judge', *_CAPTION_METRICS, *CHOICE_METRICS),
    *('llm_judge', 'drivelm'),
)


def prepare_metric(
    name: str, records: Sequence[Record], lingo_judge: str, llm_judge: LLMJudge | None
) -> Metric:
    """Loads what the metric needs, and refuses one that cannot run."""
    if name == 'accuracy':
        return _measure_accuracy
    if name == 'token_f1':
        return _measure_token_f1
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
    measure = CHOICE_METRICS[name](answers.probabilities, answers.records)
    return Measurement({name: measure}, answers.notes_on_choices)


def _measure_accuracy(answers: Answers) -> Measurement:
    return Measurement({'accuracy': Measure.share(answers.exact_matches)})


def _measure_token_f1(answers: Answers) -> Measurement:
    values = list(map(token_f1, answers.texts, answers.references))
    note = 'token_f1 counts shared words; an LLM can mark their meaning, with --judge-url'
    return Measurement({'token_f1': Measure.mean(values)}, [note])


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
