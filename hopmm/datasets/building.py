"""Builds a config's datasets, with the defaults that training adds."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from mmengine.config import Config
from mmengine.registry import DefaultScope

from hopmm.config.components import build, dataset_configs
from hopmm.datasets.dataset import QADataset
from hopmm.registry import DATASETS


def build_dataset(cfg: Config, stage: str) -> Any:
    """Builds a stage's dataset in hopmm's scope, which its transforms and wrappers need."""
    dataset = cfg[f'{stage}_dataloader']['dataset']
    dataset = for_training(dataset) if stage == 'train' else dataset
    with DefaultScope.overwrite_default_scope('hopmm'):
        return build(DATASETS, dataset, f'{stage}_dataloader.dataset')


def for_training(dataset: Mapping) -> Mapping:
    """Balances corrections, and makes a `share` draw single clips, which are more varied."""
    dataset = deepcopy(dataset)
    for each in dataset_configs(dataset):
        if 'share' in each and not each.get('without_share'):
            each.setdefault('share_by', 'clip')
        if each.get('type') in ('QADataset', QADataset) and not each.get('model_labels'):
            each.setdefault('balance', True)
    return dataset
