"""The finished runs' scores, by variant."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from hopmm.apis.study.plan import Plan, Variant
from hopmm.apis.study.runs import Run
from hopmm.config.components import build
from hopmm.datasets.building import build_dataset
from hopmm.datasets.dataset import records_of
from hopmm.errors import UserError
from hopmm.evaluation import Estimate, Scorecard, Scorer
from hopmm.evaluation.bootstrap import estimate_over_seeds, scores_by_seed
from hopmm.evaluation.choices import needs_choices
from hopmm.evaluation.predictions import read_predictions
from hopmm.evaluation.tables import footnotes
from hopmm.models.checkpoints.settings import changes_between
from hopmm.readers import Record
from hopmm.registry import METRICS

ALL = 'all'


@dataclass(frozen=True)
class Result:
    """One variant's score on one metric, for all test rows, an `apart` group or one tag."""

    variant: Variant
    rows: str
    metric: str
    share: float
    """The fraction of the training clips that the variant uses."""
    by_seed: dict[int, float]
    score: Estimate | None
    difference: Estimate | None
    """The paired difference from the reference variant, over the seeds that both have finished."""
    tag: str | None = None
    """Set for the tables by tag."""
    left_out: int = 0
    """The most rows that the metric leaves out with any seed."""


def prepare_scorer(plan: Plan, runs: Sequence[Run]) -> Scorer:
    """Builds the scorer. Call it before training, as it checks that the runs are comparable."""
    first = runs[0].cfg
    for run in runs:
        if changes := changes_between(_test_of(runs[0]), _test_of(run), ''):
            raise UserError(
                f'{run.variant.name} has another test than {runs[0].variant.name}: '
                f'{"; ".join(changes.values())}; a study compares answers to the same questions'
            )
    records = records_of(build_dataset(first, 'test'))
    for name, rows in _groups(plan, records).items():
        if not rows:
            raise UserError(f'{plan.file}: `apart` names {name}, which no test row has')
    return build(METRICS, first.test_evaluator, 'test_evaluator').scorer_for(records)


def collect(plan: Plan, runs: Sequence[Run], scorer: Scorer) -> tuple[list[Result], list[str]]:
    """Returns the finished runs' results, and notes on them. Both are empty if none finished."""
    cards: dict[str, dict[int, Scorecard]] = {variant.name: {} for variant in plan.variants}
    notes: list[str] = []
    for run in runs:
        if run.has_finished:
            answers, _, remarks, probabilities, _ = read_predictions(
                run.predictions, scorer.records
            )
            # Use probabilities only if a named metric needs them, since another variant may have no
            # choices.
            is_named = needs_choices(scorer.metrics)
            cards[run.variant.name][run.seed] = scorer(answers, probabilities if is_named else ())
            notes += [f'{run}: {remark}' for remark in remarks]
    card = next((card for by_seed in cards.values() for card in by_seed.values()), None)
    if card is None:
        return [], []
    shares = {run.variant.name: run.cfg.train_dataloader.dataset.get('share', 1) for run in runs}
    results = []
    tags = {record.tag for record in card.records}
    groups: list[tuple[str, list[int], str | None]] = [
        *((name, rows, None) for name, rows in _groups(plan, card.records).items()),
        *((f'tag {tag}', rows, tag) for tag, rows in card.rows_by_tag.items() if tag in tags),
    ]
    for (group, rows, tag), metric, variant in product(groups, card.measures, plan.variants):
        reference = {} if variant.name == plan.reference else cards[plan.reference]
        figures = _figures(cards[variant.name], reference, metric, rows)
        counts = (
            len(each.measures[metric].left_out(rows)) for each in cards[variant.name].values()
        )
        share, left_out = shares[variant.name], max(counts, default=0)
        results.append(Result(variant, group, metric, share, *figures, tag, left_out))
        if group == ALL and not _are_comparable(cards[variant.name], reference, metric):
            notes.append(f'{variant.name}: no difference in {metric}, which leaves out other rows')
    for variant in plan.variants:
        if variant.paper and not variant.paper.keys() & card.measures.keys():
            notes.append(f'{variant.name}: `paper` has none of {", ".join(card.measures)}')
    # Some notes, such as how many questions DriveLM's gate left out, differ between the runs.
    finished = {
        str(r): cards[r.variant.name][r.seed] for r in runs if r.seed in cards[r.variant.name]
    }
    head, *others = footnotes(card)
    common = [note for note in others if all(note in each.notes for each in finished.values())]
    own = [f'{run}: {n}' for run, each in finished.items() for n in each.notes if n not in common]
    return results, [f'{head}, and over the seeds where there are several', *common, *own, *notes]


def _test_of(run: Run) -> dict[str, Any]:
    dataset = {**run.cfg.test_dataloader.dataset, 'pipeline': None}  # a hint may need its own
    return {'test_dataloader.dataset': dataset, 'test_evaluator': run.cfg.test_evaluator}


def _figures(
    cards: Mapping[int, Scorecard], reference: Mapping[int, Scorecard], metric: str, rows: list[int]
) -> tuple[dict[int, float], Estimate | None, Estimate | None]:
    if not cards:
        return {}, None, None
    card = next(iter(cards.values()))
    scale = card.scale_of(metric)
    own = {seed: each.measures[metric] for seed, each in cards.items()}
    by_seed = dict(zip(own, scores_by_seed(list(own.values()), rows, scale).tolist(), strict=True))
    score = estimate_over_seeds(list(own.values()), rows, card.units, scale)
    seeds = [seed for seed in own if seed in reference]
    if not seeds or not _are_comparable(cards, reference, metric):
        return by_seed, score, None
    paired, minus = [own[s] for s in seeds], [reference[s].measures[metric] for s in seeds]
    return by_seed, score, estimate_over_seeds(paired, rows, card.units, scale, minus)


def _are_comparable(
    cards: Mapping[int, Scorecard], reference: Mapping[int, Scorecard], metric: str
) -> bool:
    seeds = cards.keys() & reference.keys()
    return all(cards[seed].covers_the_same(reference[seed], metric) for seed in seeds)


def _groups(plan: Plan, records: Sequence[Record]) -> dict[str, list[int]]:
    apart = {
        f'{key} {value}': [n for n, record in enumerate(records) if getattr(record, key) == value]
        for key, value in plan.apart
    }
    return {ALL: list(range(len(records))), **apart}
