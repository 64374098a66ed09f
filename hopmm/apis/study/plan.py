"""Reads and validates a study file."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hopmm.config.catalog import describe_models, find_config, find_study
from hopmm.config.checking import check_top_key
from hopmm.config.components import check_keys
from hopmm.config.loading import read_python_config
from hopmm.errors import UserError, naming, require_positive_int

_STUDY_KEYS = ('variants', 'seeds', 'reference', 'common', 'processes', 'apart', 'keep_checkpoints')
_VARIANT_KEYS = ('config', 'seeds', 'control', 'curve', 'paper', 'after')
_RUNTIME_KEYS = {
    'compile',
    'feature_cache',
    'env_cfg',
    'default_hooks',
    'visualizer',
    'model_wrapper_cfg',
}


@dataclass(frozen=True)
class Variant:
    name: str
    config: Path
    changes: dict[str, Any]
    """The overrides, written as in a config whose `_base_` is `config`."""
    seeds: Sequence[int]
    is_control: bool
    curve: str | None
    """The name of this variant's line in the plot of score against training data share."""
    paper: dict[str, float]
    """The paper's scores, by metric."""
    after: 'Variant | None' = None
    """The variant whose run of the same seed each of its runs starts from."""

    @property
    def slug(self) -> str:
        return re.sub(r'[^\w+=.]+', '-', self.name.lower().replace('%', 'pct')).strip('-.')


@dataclass(frozen=True)
class Plan:
    file: Path
    variants: Sequence[Variant]
    reference: str
    processes: int
    """The world size of each run."""
    apart: Sequence[tuple[str, str]]
    """Groups of rows that are also scored separately, such as `('drive', 'Seq05VD')`."""
    keep_checkpoints: bool


def read_plan(name_or_path: str | Path) -> Plan:
    file = find_study(name_or_path)
    study = {k: v for k, v in read_python_config(file).to_dict().items() if not k.startswith('_')}
    with naming(file):
        return _plan(file, study)


def merged(base: Mapping, changes: Mapping) -> dict[str, Any]:
    """Merges two sets of overrides. `_delete_` is kept, for the config that they apply to."""
    result = dict(base)
    for key, value in changes.items():
        nests = isinstance(value, Mapping) and isinstance(base.get(key), Mapping)
        result[key] = merged(base[key], value) if nests and not value.get('_delete_') else value
    return result


def _plan(file: Path, study: Mapping[str, Any]) -> Plan:
    check_keys(study, _STUDY_KEYS, 'study', 'a study')
    entries = study.get('variants')
    if not entries or not isinstance(entries, Mapping):
        raise UserError("`variants` must be a dict such as {'HoP': dict(config='NAME')}")
    common = {'seeds': study.get('seeds', [0, 1, 2]), **_as_dict(study.get('common', {}), 'common')}
    variants: list[Variant] = []
    for name, entry in entries.items():
        variants.append(_variant(file, name, common, entry, variants))
    folders: dict[str, str] = {}
    for variant in variants:
        if (first := folders.setdefault(variant.slug, variant.name)) != variant.name:
            raise UserError(f'{first!r} and {variant.name!r} would share a folder; rename one')
    reference = study.get('reference', variants[0].name)
    if reference not in list(entries):
        raise UserError(f'`reference` is {reference!r}, and the variants are {", ".join(entries)}')
    require_positive_int('processes', processes := study.get('processes', 1))
    apart = _as_dict(study.get('apart', {}), 'apart')
    check_keys(apart, ('drive', 'tag', 'table'), 'apart', 'it')
    groups = [(key, str(value)) for key, values in apart.items() for value in _as_list(values)]
    if not isinstance(keeps := study.get('keep_checkpoints', True), bool):
        raise UserError(f'`keep_checkpoints` must be True or False, not {keeps!r}')
    return Plan(file, variants, reference, processes, groups, keeps)


def _variant(
    file: Path, name: Any, common: Mapping, entry: Any, above: Sequence[Variant]
) -> Variant:
    where = f'variants[{name!r}]'
    if not isinstance(name, str) or not name[:1].isalnum() or not name.isprintable():
        raise UserError(f'{where}: a name is one line, and starts with a letter or a digit')
    entry = merged(common, {'config': entry} if isinstance(entry, str) else _as_dict(entry, where))
    if not isinstance(entry.get('config'), str):
        raise UserError(f'{where} needs a `config`: a name from `hopmm list`, or a file')
    beside = file.parent / entry['config']
    config = find_config(beside if beside.is_file() else entry['config']).resolve()
    seeds = _as_list(entry['seeds'])
    if not seeds or any(type(s) is not int or s < 0 for s in seeds) or len(set(seeds)) < len(seeds):
        raise UserError(f'{where}: seeds must be different whole numbers from 0, not {seeds!r}')
    changes = {key: value for key, value in entry.items() if key not in _VARIANT_KEYS}
    for key in changes:
        if '.' in str(key):
            raise UserError(f'{where}: write {key!r} as nested dicts, as in a config')
        check_top_key(key, where)
    if 'seed' in _as_dict(changes.get('randomness', {}), f'{where}.randomness'):
        raise UserError(f'{where}: set `seeds` in place of randomness.seed')
    if not isinstance(entry.get('curve') or '', str):
        raise UserError(f"{where}.curve must be a line's name, not {entry['curve']!r}")
    is_as_shipped = changes.keys() <= _RUNTIME_KEYS
    indexed = describe_models().get(entry['config'], {}) if is_as_shipped else {}
    paper = _as_dict(entry.get('paper', indexed.get('PaperScores', {})), f'{where}.paper')
    if not all(isinstance(score, int | float) for score in paper.values()):
        raise UserError(f'{where}.paper must hold numbers, as in dict(lingo_judge=67.8)')
    paper = {str(metric).lower().replace('-', '_'): score for metric, score in paper.items()}
    after = next((each for each in above if each.name == entry.get('after')), None)
    if 'after' in entry and (after is None or after.after or set(seeds) - set(after.seeds)):
        raise UserError(f'{where}.after must name a variant above, with its seeds and no `after`')
    is_control = bool(entry.get('control'))
    return Variant(name, config, changes, seeds, is_control, entry.get('curve'), paper, after)


def _as_dict(value: Any, where: str) -> Mapping:
    if not isinstance(value, Mapping):
        raise UserError(f'{where} must be a dict, not {value!r}')
    return value


def _as_list(value: Any) -> list:
    return list(value) if isinstance(value, list | tuple | range) else [value]
