"""A run's files: `VARIANT/seed-N.py`, an ordinary config, and its work folder `VARIANT/seed-N/`."""

import ast
import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from pprint import pformat
from tempfile import TemporaryDirectory
from typing import Any

from mmengine.config import Config

from hopmm.config.loading import load_config
from hopmm.errors import UserError
from hopmm.files import write_text
from hopmm.models.checkpoints.folder import LAST_CHECKPOINT
from hopmm.models.checkpoints.settings import changes_between
from hopmm.study.plan import Variant, merged

FORMAT_VERSION = 1

_NO_PART_OF_THE_RESULT = (
    *('work_dir', 'feature_cache', 'default_hooks', 'log_', 'visualizer', 'env_cfg'),
    *('val_', 'test_evaluator', 'train_dataloader.num_workers', 'test_dataloader.num_workers'),
)


@dataclass(frozen=True)
class Run:
    variant: Variant
    seed: int
    folder: Path
    source: str
    """Of its config."""
    cfg: Config
    tiny: bool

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
        return self._read_state().get('finished', False)

    def check_unchanged(self) -> None:
        """One that failed before it saved anything may be mended freely."""
        state = self._read_state()
        if state and (state['finished'] or (self.folder / LAST_CHECKPOINT).exists()):
            changes = changes_between(
                state['settings'],
                self._settings(),
                '',
                also=('pretrained', 'freeze', 'freeze_embeddings', 'max_new_tokens'),
            )
            if found := [t for k, t in changes.items() if not k.startswith(_NO_PART_OF_THE_RESULT)]:
                raise UserError(
                    f'{self.folder} was run with other settings: {"; ".join(found)}; '
                    'rename the variant, or delete that folder'
                )

    def begin(self) -> None:
        write_text(self.config, self.source)
        self._write_state(finished=False)

    def finish(self, keep_checkpoints: bool) -> None:
        self._write_state(finished=True)
        if not keep_checkpoints:
            for weights in self.folder.glob('*/model.safetensors'):
                shutil.rmtree(weights.parent, ignore_errors=True)
            (self.folder / LAST_CHECKPOINT).unlink(missing_ok=True)

    def _settings(self) -> dict[str, Any]:
        settings = {**self.cfg.to_dict(), 'tiny': self.tiny}
        return json.loads(json.dumps(settings, default=lambda value: value.__name__))

    def _write_state(self, finished: bool) -> None:
        state = dict(format_version=FORMAT_VERSION, finished=finished, settings=self._settings())
        write_text(self.folder / 'run.json', json.dumps(state, indent=1))

    def _read_state(self) -> dict[str, Any]:
        path = self.folder / 'run.json'
        try:
            state = json.loads(path.read_bytes())
            version = state['format_version']
        except FileNotFoundError:
            return {}
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f'{path} is damaged; delete its folder to run it again') from error
        if version != FORMAT_VERSION:
            raise UserError(f'{path} has format version {version}; upgrade hopmm')
        return state


def plan_runs(variant: Variant, work_dir: Path, tiny: bool) -> list[Run]:
    """Checks each one's config, and writes nothing."""
    cfg = _load(variant, _source(variant, variant.changes))
    evaluator = cfg.get('test_evaluator')
    is_scored = isinstance(evaluator, dict) and evaluator.get('type') == 'QAMetric'
    if not (is_scored and cfg.get('train_dataloader') and cfg.get('test_dataloader')):
        raise UserError(f'{variant.name}: its config must train, and test with one QAMetric')
    runs = []
    for seed in variant.seeds:
        folder = (work_dir / variant.slug / f'seed-{seed}').absolute()
        own: dict[str, Any] = {'work_dir': str(folder), 'randomness': {'seed': seed}}
        if 'folder' not in cfg.get('feature_cache', {}):
            own['feature_cache'] = {'folder': str(work_dir.absolute() / 'features')}
        data = cfg.train_dataloader.dataset
        if data.get('share', 1) < 1 and not {'share_seed', 'without_share'} & set(data):
            own['train_dataloader'] = {'dataset': {'share_seed': seed}}  # the draw is chance too
        source = _source(variant, merged(variant.changes, own))
        runs.append(Run(variant, seed, folder, source, _load(variant, source), tiny))
    return runs


def _source(variant: Variant, changes: dict[str, Any]) -> str:
    lines = ['# Written by `hopmm study`, which overwrites it.']
    for key, value in {'_base_': str(variant.config), **changes}.items():
        text = pformat(value, sort_dicts=False, width=90)  # the order of the hints counts
        try:
            ast.literal_eval(text)
        except (SyntaxError, ValueError) as error:
            raise UserError(f'{variant.name}: `{key}` must hold only plain values') from error
        lines.append(f'{key} = {text}')
    return '\n'.join([*lines, ''])


def _load(variant: Variant, source: str) -> Config:
    with TemporaryDirectory() as folder:
        write_text(path := Path(folder, 'variant.py'), source)
        try:
            return load_config(path)
        except UserError as error:
            raise UserError(f'{variant.name}: {str(error).removeprefix(f"{path}: ")}') from error
