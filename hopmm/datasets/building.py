"""A config's data set, where no runner has set the scope."""

from typing import Any

from mmengine.config import Config
from mmengine.registry import DefaultScope

from hopmm.config.components import build
from hopmm.registry import DATASETS


def build_dataset(cfg: Config, stage: str) -> Any:
    """mmengine looks up a pipeline's steps, and a wrapper's data sets, in the default scope."""
    with DefaultScope.overwrite_default_scope('hopmm'):
        return build(DATASETS, cfg[f'{stage}_dataloader']['dataset'], f'{stage}_dataloader.dataset')
