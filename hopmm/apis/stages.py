"""Trains a config after the earlier stages that it depends on."""

import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from mmengine.config import Config

from hopmm.apis.commands import Job, Worker, work_through
from hopmm.config.catalog import list_models
from hopmm.config.loading import load_config
from hopmm.errors import UserError
from hopmm.models.checkpoints.folder import LAST_CHECKPOINT, Checkpoint
from hopmm.models.sources.scene_words import finding_sources

_HOP_ONLY_KEYS = (
    *('model.adapter', 'model.fusion', 'model.hints', 'model.llm', 'model.frame_label'),
    *('model.base', 'model.processor', 'train_cfg.global_'),
)


class Stage(NamedTuple):
    work_dir: Path
    command: list[str]
    """The arguments of `hopmm` that train it."""


def train_stages(
    config: str, processes: int = 1, tiny: bool = False, options: Sequence[str] = ()
) -> Path:
    """Trains a config and its earlier stages, as `tools/train_stages.py` does.

    An earlier stage is a config whose folder `work_dirs/NAME` this config names in `load_from` or
    in a hint's `pretrained`. Finished stages are skipped, and an unfinished one is resumed.

    Args:
        config: A config's name or path.
        processes: The world size of each stage.
        tiny: Whether to shrink each model to a few random layers.
        options: Overrides as `KEY=VALUE` strings, as for `--cfg-options`. Each stage gets those
            that apply to its model.

    Returns:
        The work folder of the last stage.

    Examples:
        ```python
        from hopmm.apis.stages import train_stages

        work_dir = train_stages('efficient-hop_llava-1.5-7b_lingoqa', processes=8)
        ```
    """
    stages = plan_stages(config, tiny, options)
    stopped = 'the stages were stopped; the same command goes on with them'
    work_through([_train_in_turn(stages)], [Worker(processes, {})], stopped)
    return stages[-1].work_dir


def plan_stages(config: str, tiny: bool = False, options: Sequence[str] = ()) -> list[Stage]:
    """Lists a config's earlier stages in the order of training, and then its own."""
    cfg, stages, overrides = load_config(config), list[Stage](), []
    for key, name in earlier_stages(cfg):
        stages += plan_stages(name, tiny, options)
        overrides.append(f'{key}={stages[-1].work_dir}')
    overrides += _options_for(cfg.model, options)
    work_dir = Path('work_dirs', Path(cfg.filename).stem + '_tiny' * tiny)
    command = ['train', config, '--resume', '--work-dir', str(work_dir), *['--tiny'] * tiny]
    command += ['--cfg-options', *overrides] if overrides else []
    return [*stages, Stage(work_dir, command)]


def earlier_stages(cfg: Config) -> Iterator[tuple[str, str]]:
    """Yields `(key, NAME)` for each key set to `work_dirs/NAME`, where NAME is a shipped config."""
    hints = {f'model.hints.{n}': hint for n, hint in (cfg.model.get('hints') or {}).items() if hint}
    inner = {
        f'{key}.sources.{name}': source
        for key, hint in hints.items()
        for name, source in finding_sources(hint).items()
    }
    paths = {f'{key}.pretrained': part.get('pretrained') for key, part in (hints | inner).items()}
    for key, path in {**paths, 'load_from': cfg.get('load_from')}.items():
        if path and Path(path).parent == Path('work_dirs') and Path(path).name in list_models():
            yield key, Path(path).name


def has_finished(work_dir: Path) -> bool:
    if not (work_dir / LAST_CHECKPOINT).is_file():
        return False
    meta = Checkpoint.open(work_dir).meta
    return meta['iter'] >= meta['max_iters']


def _train_in_turn(stages: Sequence[Stage]) -> Job:
    for work_dir, command in stages:
        if has_finished(work_dir):
            print(f'{work_dir} has finished; skipped', file=sys.stderr)
            continue
        print(f'Training {work_dir}', file=sys.stderr)
        yield command, None
        if not has_finished(work_dir):
            raise UserError(f'{work_dir} did not finish; once that is mended, run this again')


def _options_for(model: Config, options: Sequence[str]) -> Iterator[str]:
    """Adapts the overrides to one stage's model.

    An encoder option also applies to a head's backbone, so that all stages share one encoder. A
    head gets none of the options that only a `HoP` has.
    """
    for option in options:
        if option.startswith('model.encoder.') and 'backbone' in model:
            yield option.replace('model.', 'model.backbone.', 1)
        elif 'llm' in model or 'base' in model or not option.startswith(_HOP_ONLY_KEYS):
            yield option
