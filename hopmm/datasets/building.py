"""Builds a config's dataset without a runner."""

from typing import Any

from mmengine.config import Config
from mmengine.registry import DefaultScope

from hopmm.config.components import build
from hopmm.registry import DATASETS


def build_dataset(cfg: Config, stage: str) -> Any:
    """Builds a stage's dataset in hopmm's scope, which its transforms and wrappers need."""
    with DefaultScope.overwrite_default_scope('hopmm'):
        return build(DATASETS, cfg[f'{stage}_dataloader']['dataset'], f'{stage}_dataloader.dataset')
