"""Balances a person's corrections, from which a model would first learn the commonest answer."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from itertools import cycle, islice
from typing import NamedTuple

from hopmm.readers import Record
from hopmm.readers.choices import choices_in, standard_form, yes_or_no
from hopmm.readers.labels import is_model_labelled


class Balance(NamedTuple):
    rows: list[int]
    """The rows to train on, some of them repeated."""
    one_sided: dict[str, str]
    """The questions that are left out, each with its only answer."""
    left_out: int


def balance_corrections(records: Iterable[Record]) -> Balance:
    """Repeats each question's rarer answers as often as its commonest.

    Only the rows from `hopmm label` with choices, or with a yes or a no, are balanced.
    """
    rows, corrections = [], []
    for row, record in enumerate(records):
        if answer := _class_of(record):
            corrections.append((row, record, answer))
        else:
            rows.append(row)
    asked = Counter(record.question for _, record, _ in corrections)
    groups: dict[Hashable, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for row, record, answer in corrections:
        # A question that is asked once has no habit of its own, so such questions count as one.
        key = record.question if asked[record.question] > 1 else None
        groups[key, frozenset(choices_in(record.fields))][answer].append(row)
    left_out = set[int]()
    for by_answer in groups.values():
        most = max(map(len, by_answer.values()))
        repeated = [row for own in by_answer.values() for row in islice(cycle(own), most)]
        (rows.extend if len(by_answer) > 1 else left_out.update)(repeated)
    one_sided = {record.question: answer for row, record, answer in corrections if row in left_out}
    return Balance(sorted(rows), one_sided, len(left_out))


def _class_of(record: Record) -> str | None:
    if not (record.references and is_model_labelled(record)):
        return None
    answer = record.references[0]
    return standard_form(answer) if choices_in(record.fields) else yes_or_no(answer)
