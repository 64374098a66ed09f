"""Trains a config after the earlier stages that it depends on."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from mmengine.config import Config

from hopmm.config.catalog import list_models
from hopmm.config.loading import load_config
from hopmm.errors import Terminated, UserError
from hopmm.models.checkpoints.folder import LAST_CHECKPOINT, Checkpoint
from hopmm.models.sources.scene_words import finding_sources
from hopmm.utils.processes import noting_stops, tied_to_this_process

_HOP_ONLY_KEYS = (
    *('model.adapter', 'model.fusion', 'model.hints', 'model.llm', 'model.frame_label'),
    *('model.base', 'model.processor', 'train_cfg.global_'),
)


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
    cfg = load_config(config)
    needs = earlier_stages(cfg)
    results = [f'{key}={train_stages(name, processes, tiny, options)}' for key, name in needs]
    options = list(_options_for(cfg.model, options))
    work_dir = Path('work_dirs', Path(cfg.filename).stem + ('_tiny' if tiny else ''))
    if has_finished(work_dir):
        print(f'{work_dir} has finished; skipped', file=sys.stderr)
        return work_dir
    command = ['-m', 'hopmm.cli', 'train', config, '--resume', '--work-dir', str(work_dir)]
    command += ['--tiny'] * tiny + (
        ['--cfg-options', *results, *options] if results or options else []
    )
    if processes > 1:
        port = os.environ.get('PORT', '29500')
        launcher = ['-m', 'hopmm.cli.launch', f'--nproc-per-node={processes}']
        command = [*launcher, f'--master-port={port}', *command]
    print(f'Training {work_dir}', file=sys.stderr)
    _run_to_the_end([sys.executable, *command])
    if not has_finished(work_dir):
        raise UserError(f'{work_dir} did not finish; once that is mended, run this again')
    return work_dir


def _run_to_the_end(command: Sequence[str]) -> None:
    """Runs a stage, and waits for it to exit.

    The stage gets its own process session, so Ctrl-C reaches it only once, as the SIGTERM that is
    sent here. It then saves a checkpoint.
    """
    env = {**os.environ, **tied_to_this_process()}
    with (
        noting_stops() as stops,
        subprocess.Popen(
            command, env=env, stdout=subprocess.DEVNULL, start_new_session=True
        ) as stage,
    ):
        while stage.poll() is None and not stops:
            time.sleep(0.2)
        stage.terminate()
    if stops:
        raise Terminated('the stages were stopped; the same command goes on with them')


def earlier_stages(cfg: Config) -> Iterator[tuple[str, str]]:
    """Yields `(key, NAME)` for each key set to `work_dirs/NAME`, where NAME is a shipped config."""
    hints = {f'model.hints.{n}': hint for n, hint in (cfg.model.get('hints') or {}).items() if hint}
    inner = {
        f'{key}.sources.{name}': source
        for key, hint in hints.items()
        for name, source in finding_sources(hint).items()
    }
    sources = {f'{key}.pretrained': part.get('pretrained') for key, part in (hints | inner).items()}
    for key, source in {**sources, 'load_from': cfg.get('load_from')}.items():
        if (
            source
            and Path(source).parent == Path('work_dirs')
            and Path(source).name in list_models()
        ):
            yield key, Path(source).name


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


def has_finished(work_dir: Path) -> bool:
    if not (work_dir / LAST_CHECKPOINT).is_file():
        return False
    meta = Checkpoint.open(work_dir).meta
    return meta['iter'] >= meta['max_iters']
