"""Each benchmark's scoring conventions. A reader names its benchmark in `fields`."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from hopmm.errors import UserError
from hopmm.evaluation.accuracy import share_of_sentences
from hopmm.readers import Record
from hopmm.readers.drivelm import STAGES, score_tags


class Protocol(NamedTuple):
    metrics: tuple[str, ...] = ('accuracy',)
    unscaled: tuple[str, ...] = ()
    """The metrics that are not multiplied by 100."""
    tags: tuple[str, ...] = ()
    """The order of the table's rows."""


_PROTOCOLS = {
    'lingoqa': Protocol(('lingo_judge', 'bleu_4', 'meteor', 'cider')),
    # SPICE is in DRAMA's table too, but few machines have the old Java that it needs.
    'drama': Protocol(('bleu_1', 'bleu_4', 'meteor', 'rouge_l', 'cider'), unscaled=('cider',)),
    'bddx': Protocol(('cider', 'bleu_4', 'rouge_l'), tags=('Easy', 'Medium', 'Hard')),
    'drivelm': Protocol(('drivelm', 'accuracy'), tags=STAGES),
}


def protocol_of(records: Sequence[Record]) -> Protocol:
    """Returns the conventions of the records' benchmark, or else the metrics that suit them."""
    if protocol := _benchmark_protocol(records):
        return protocol
    if not (sentences := share_of_sentences(records)):
        return Protocol()
    return Protocol(('token_f1', 'accuracy') if sentences > 0.5 else ('accuracy', 'token_f1'))


def is_benchmark(records: Sequence[Record]) -> bool:
    return _benchmark_protocol(records) is not None


def _benchmark_protocol(records: Sequence[Record]) -> Protocol | None:
    # DriveLM's training file has no score tags. If only some rows lack them, the metric says so.
    if all(record.tag in STAGES for record in records) and any(map(score_tags, records)):
        return _PROTOCOLS['drivelm']
    names = {_benchmark_of(record) for record in records}
    return _PROTOCOLS.get(names.pop()) if len(names) == 1 else None


def is_scored(record: Record) -> bool:
    return _bddx_turn(record) != 'control'


def only_answered(records: Sequence[Record], answered: Collection[str]) -> list[Record]:
    """Keeps the records with these ids. A BDD-X action and justification are kept only together."""
    lacking = {record.id for record in records if record.id not in answered}
    for record in records:
        pair = {record.id, record.follows or ''}
        if _bddx_turn(record) == 'justification' and pair & lacking:
            lacking |= pair
    return [record for record in records if record.id not in lacking]


def scored_pairs(
    records: Sequence[Record], answers: Sequence[str | None]
) -> list[tuple[Record, str | None]]:
    """Pairs records with answers. BDD-X's two turns are joined, and its control turns dropped."""
    pairs: list[tuple[Record, str | None]] = []
    for record, answer in zip(records, answers, strict=True):
        if _bddx_turn(record) == 'justification':
            if not pairs or pairs[-1][0].id != record.follows:
                raise UserError(f'{record.origin}: this justification follows no action')
            action, said = pairs.pop()
            joined = action._replace(
                question=f'{action.question}\n{record.question}',
                references=[f'{action.references[0]} {text}' for text in record.references],
            )
            pairs.append((joined, None if None in (said, answer) else f'{said} {answer}'.strip()))
        elif is_scored(record):
            pairs.append((record, answer))
    return pairs


def _benchmark_of(record: Record) -> str:
    return str(record.fields.get('benchmark'))


def _bddx_turn(record: Record) -> str | None:
    return record.fields.get('turn') if _benchmark_of(record) == 'bddx' else None
