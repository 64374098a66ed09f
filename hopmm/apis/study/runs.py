"""A run's files: `VARIANT/seed-N.py`, an ordinary config, and its work folder `VARIANT/seed-N/`."""

import ast
import json
import shutil
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from pprint import pformat
from tempfile import TemporaryDirectory
from typing import Any

from mmengine.config import Config

from hopmm.apis.study.plan import Variant, merged
from hopmm.config.loading import load_config
from hopmm.config.migrations import keep_defaults_of_format, stored_qwen3_vl_parts
from hopmm.datasets.building import build_dataset
from hopmm.datasets.dataset import qa_datasets_in
from hopmm.errors import UserError, naming
from hopmm.models.checkpoints.folder import LAST_CHECKPOINT
from hopmm.models.checkpoints.settings import added_parts, changes_between
from hopmm.readers.digests import changed_data, describe_data
from hopmm.utils.files import write_text

FORMAT_VERSION = 3

_DEFAULTS = 'defaults_of_format'
_IGNORED_KEYS = (
    *('work_dir', 'feature_cache', 'default_hooks', 'log_', 'visualizer', 'env_cfg', 'val_'),
    *('test_evaluator', 'test_dataloader.batch_size', 'compile', 'custom_imports'),
    *('train_dataloader.num_workers', 'test_dataloader.num_workers', 'test_cfg.allow_leakage'),
)
_TEST_KEYS = ('test_', 'model.max_new_tokens')


@dataclass(frozen=True)
class Run:
    variant: Variant
    seed: int
    folder: Path
    config_text: str
    cfg: Config
    tiny: bool
    inputs: dict[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        return f'{self.variant.name}, seed {self.seed}'

    @property
    def config(self) -> Path:
        return self.folder.with_suffix('.py')

    @property
    def log(self) -> Path:
        return self.folder.with_suffix('.log')

    @property
    def predictions(self) -> Path:
        return self.folder / 'predictions.jsonl'

    @property
    def has_finished(self) -> bool:
        return _read_state(self.folder).get('status') == 'finished'

    @property
    def has_failed(self) -> bool:
        return _read_state(self.folder).get('status') == 'failed'

    def check_unchanged(self) -> None:
        """Raises if the settings or data have changed, unless the run has saved nothing yet."""
        state, is_tested = _read_state(self.folder), self.has_finished
        has_results = state and (is_tested or (self.folder / LAST_CHECKPOINT).exists())
        if has_results and (found := list(_changed_inputs(state, self.inputs, is_tested))):
            raise UserError(
                f'{self.folder} was run with other settings or data: {"; ".join(found)}; '
                'rename the variant, or delete that folder'
            )

    def begin(self) -> None:
        write_text(self.config, self.config_text)
        self._write_state('begun')

    def fail(self) -> None:
        self._write_state('failed')

    def finish(self, keep_checkpoints: bool) -> None:
        self._write_state('finished')
        if not keep_checkpoints:
            for weights in self.folder.glob('*/model.safetensors'):
                shutil.rmtree(weights.parent, ignore_errors=True)
            (self.folder / LAST_CHECKPOINT).unlink(missing_ok=True)

    def _write_state(self, status: str) -> None:
        state = dict(format_version=FORMAT_VERSION, status=status, **self.inputs)
        write_text(self.folder / 'run.json', json.dumps(state, indent=1))


def plan_runs(variant: Variant, work_dir: Path, tiny: bool) -> list[Run]:
    """Returns one run for each of the variant's seeds. Checks their configs, and writes nothing."""
    cfg = _load(variant, _config_text(variant, variant.changes))
    _check_dropped_hints(variant)
    evaluator = cfg.get('test_evaluator')
    is_scored = isinstance(evaluator, dict) and evaluator.get('type') == 'QAMetric'
    loaders = [cfg.get(f'{stage}_dataloader') or {} for stage in ('train', 'test')]
    if not (is_scored and all(loader.get('dataset') for loader in loaders)):
        raise UserError(f'{variant.name}: its config must train, and test with one QAMetric')
    defaults = _as_first_runs(variant, cfg, work_dir)
    data = cfg.train_dataloader.dataset
    runs = []
    for seed in variant.seeds:
        folder = (work_dir / variant.slug / f'seed-{seed}').absolute()
        own: dict[str, Any] = {'work_dir': str(folder), 'randomness': {'seed': seed}, **defaults}
        if variant.after:
            own['load_from'] = str(folder.parents[1] / variant.after.slug / folder.name)
        if 'folder' not in (cfg.get('feature_cache') or {}):
            own['feature_cache'] = {'folder': str(work_dir.absolute() / 'features')}
        if data.get('share', 1) != 1 and not {'share_seed', 'without_share'} & set(data):
            # Each seed draws its own clips.
            own['train_dataloader'] = {'dataset': {'share_seed': seed}}
        config_text = _config_text(variant, merged(variant.changes, own))
        runs.append(Run(variant, seed, folder, config_text, _load(variant, config_text), tiny))
    return runs


def with_inputs(runs: Iterable[Run]) -> Iterator[Run]:
    known: dict[str, list] = {}
    for run in runs:
        with naming(run.variant.name):
            yield replace(run, inputs=_describe_inputs(run.cfg, run.tiny, known))


def _as_first_runs(variant: Variant, cfg: Config, work_dir: Path) -> dict[str, Any]:
    """Returns the overrides with which a study's later runs are made as its first ones were."""
    paths = sorted(work_dir.glob('*/seed-*/run.json'), key=lambda p: p.parts[-3] != variant.slug)
    stored = [_read_state(path.parent)['settings'] for path in paths]
    defaults = next(({_DEFAULTS: each[_DEFAULTS]} for each in stored if _DEFAULTS in each), {})
    if defaults and 'MixedClipSampler' in repr(variant.changes):
        raise UserError(f'{variant.name}: {work_dir} is older than its sampler; use another folder')
    for model in (each['model'] for each in stored):  # of this variant first
        if cfg.model.get('base') in (model.get('base'), (model.get('llm') or {}).get('pretrained')):
            if parts := stored_qwen3_vl_parts(cfg.model, model):
                defaults['model'] = json.loads(json.dumps(parts))
            break
    return defaults


def _describe_inputs(cfg: Config, tiny: bool, known: dict[str, list]) -> dict[str, Any]:
    """Describes a run's settings and data. `known` caches the datasets' hashes between runs."""
    data = {}
    for stage in ('train', 'test'):
        dataset = cfg[f'{stage}_dataloader'].dataset
        if repr(dataset) not in known:
            parts = qa_datasets_in(build_dataset(cfg, stage))
            known[repr(dataset)] = list(map(describe_data, parts))
        data[stage] = known[repr(dataset)]
    settings = json.dumps({**cfg.to_dict(), 'tiny': tiny}, default=lambda value: value.__name__)
    return {'settings': json.loads(settings), 'data': data}


def _changed_inputs(then: Mapping, now: Mapping, is_tested: bool) -> Iterator[str]:
    before, after = then['settings'], now['settings']
    counted = ('pretrained', 'base', 'freeze', 'freeze_embeddings', 'max_new_tokens')
    skipped = _IGNORED_KEYS + _TEST_KEYS * (not is_tested)
    changes = changes_between(before, after, '', also=counted)
    if found := [text for key, text in changes.items() if not key.startswith(skipped)]:
        yield from found
        return
    # An empty part, such as `lora=dict()`, has no key that could differ.
    yield from (f'model.{part} is new' for part in added_parts(before['model'], after['model']))
    yield from (f'model.{part} is gone' for part in added_parts(after['model'], before['model']))
    for stage in ('train', 'test') if is_tested else ('train',):
        scored_anew = 'answers' if stage == 'test' else None
        for _, change in changed_data(then['data'][stage], now['data'][stage], scored_anew):
            yield change


def _read_state(folder: Path) -> dict[str, Any]:
    path = folder / 'run.json'
    try:
        state = json.loads(path.read_bytes())
        version = state['format_version']
    except FileNotFoundError:
        return {}
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f'{path} is damaged; delete its folder to run it again') from error
    if version not in (1, 2, FORMAT_VERSION):
        raise UserError(f'{path} has format version {version}; upgrade hopmm')
    keep_defaults_of_format(version, state['settings'])
    return state


def _check_dropped_hints(variant: Variant) -> None:
    """Refuses to drop an unknown hint. After a typo, an ablation would train the whole model."""
    hints = variant.changes.get('model', {}).get('hints') or {}
    if dropped := [name for name, hint in hints.items() if hint is None]:
        known = load_config(variant.config).model.get('hints') or {}
        if unknown := [name for name in dropped if name not in known]:
            raise UserError(
                f'{variant.name}: no hint {unknown[0]!r} to drop; '
                f'its config has {", ".join(known) or "none"}'
            )


def _config_text(variant: Variant, changes: dict[str, Any]) -> str:
    lines = ['# Written by `hopmm study`, which overwrites it.']
    for key, value in {'_base_': str(variant.config), **changes}.items():
        text = pformat(value, sort_dicts=False, width=90)  # the order of the hints counts
        try:
            ast.literal_eval(text)
        except (SyntaxError, ValueError) as error:
            raise UserError(f'{variant.name}: `{key}` must hold only plain values') from error
        lines.append(f'{key} = {text}')
    return '\n'.join([*lines, ''])


def _load(variant: Variant, config_text: str) -> Config:
    with TemporaryDirectory() as folder:
        write_text(path := Path(folder, 'variant.py'), config_text)
        try:
            return load_config(path)
        except UserError as error:
            raise UserError(f'{variant.name}: {str(error).removeprefix(f"{path}: ")}') from error
