"""Trains a model's own segmentation head before the model, as its config's `train_head` says."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from mmengine.config import Config
from mmengine.registry import DefaultScope
from safetensors.torch import load_file

from hopmm.config.components import build, resolve
from hopmm.datasets import LabelMapDataset
from hopmm.datasets.building import for_training
from hopmm.engine import HoPRunner
from hopmm.errors import UserError
from hopmm.models import HeadSegmenter
from hopmm.models.checkpoints.as_trained import starting_model
from hopmm.models.checkpoints.folder import Checkpoint
from hopmm.models.sources.scene_words import finding_sources
from hopmm.models.vlm.clips import MAX_VISUAL_TOKENS
from hopmm.models.vlm.composing import part_configs
from hopmm.readers.findings.masks import MASK_SIZE
from hopmm.readers.leakage import read_hashes
from hopmm.registry import MODELS, SOURCES

_SHARED = (
    *('default_scope', 'precision', 'feature_cache', 'randomness', 'env_cfg', 'launcher'),
    *('log_processor', 'visualizer', 'custom_imports'),
)
_EPOCHS, _LEAST_STEPS, _MOST_STEPS = 5, 1_000, 100_000


class OwnHead(NamedTuple):
    """A `HeadSegmenter` that has yet to be trained."""

    source: Any
    """Its dict in the model's config."""
    module: str
    """Its name in the model."""
    stage: Config
    """The mmsegmentation config that trains it."""

    def train_first(self, cfg: Config) -> HoPRunner:
        """Trains it, completes the model's config `cfg`, and returns a runner that holds it."""
        HoPRunner.from_cfg(self.stage).train()
        trained = Checkpoint.open(self.stage.work_dir)
        self.source.architecture = {'decode_head': trained.meta['config']['model']['decode_head']}
        self.source.classes = trained.meta['classes']
        runner, weights = HoPRunner.from_cfg(cfg), load_file(trained.weights_file)
        own = {name: each for name, each in weights.items() if name.startswith('decode_head.')}
        runner.bare_model.get_submodule(self.module).head.model.load_state_dict(own)
        runner.trained_on |= read_hashes(trained.folder)
        return runner


def head_to_train(cfg: Config) -> OwnHead | None:
    """Plans the head's training. If the starting checkpoint holds it, `cfg` takes that instead."""
    heads = dict(_own_heads(cfg.model))
    if not heads or not (cfg.get('train_head') or any(map(_is_bare, heads.values()))):
        return None
    if len(heads) > 1 or not cfg.get('train_head'):
        raise UserError(
            'a HeadSegmenter needs `pretrained`, unless it is the only one and the config has '
            '`train_head`, as efficient-hop-scene_custom does'
        )
    (((hint, name), source),) = heads.items()
    sources = ((starting_model(cfg).get('hints') or {}).get(hint) or {}).get('sources') or {}
    if not _is_bare(stored := sources.get(name) or {}):
        source.update({key: stored.get(key) for key in ('architecture', 'classes')})
        return None
    stage = _stage_config(cfg, source.get('encoder'), **cfg.train_head)
    return OwnHead(source, f'hints.{hint}.sources.{name}', stage)


def _own_heads(model: Mapping) -> Iterator[tuple[tuple[str, str], Any]]:
    for hint, hint_cfg in (model.get('hints') or {}).items():
        for name, source in finding_sources(hint_cfg or {}).items():
            kind = resolve(SOURCES, source, f'model.hints.{hint}.sources.{name}')
            if issubclass(kind, HeadSegmenter) and not source.get('pretrained'):
                yield (hint, name), source


def _is_bare(source: Mapping) -> bool:
    return not source.get('architecture')


def _stage_config(
    cfg: Config,
    encoder: Mapping | None,
    decode_head: Mapping,
    optimizer: Mapping,
    max_iters: int | None = None,
    dataset: Mapping | None = None,
) -> Config:
    """Builds the mmsegmentation config, with the model's own encoder and training rows."""
    model = cfg.model
    if encoder is None and model.get('base'):
        own = {'pretrained': model.base, 'processor': model.get('processor')}
        if budget := model.get('max_visual_tokens', MAX_VISUAL_TOKENS):
            own['max_visual_tokens'] = budget
        encoder = part_configs(model)['encoder'] | own
    encoder = encoder or model.encoder
    rows = for_training(dataset or cfg.train_dataloader.dataset)
    with DefaultScope.overwrite_default_scope('hopmm'):
        frames = LabelMapDataset(rows, model.get('video'))
        sizes = {
            'in_channels': build(MODELS, encoder, 'model.encoder').out_width,
            'num_classes': len(frames.metainfo['classes']),
        }
    steps = _EPOCHS * len(frames) // int(os.environ.get('WORLD_SIZE', 1))
    stage = dict(
        model=dict(
            type='mmseg.EncoderDecoder',
            data_preprocessor=dict(type='mmseg.SegDataPreProcessor', size_divisor=1),
            backbone=dict(type='hopmm.EncoderBackbone', encoder=encoder),
            decode_head={'loss_decode': _weighted_loss(frames.shares), **decode_head, **sizes},
        ),
        train_dataloader=dict(
            batch_size=1,  # frames of several sizes would be padded, and so changed
            num_workers=cfg.train_dataloader.get('num_workers', 0),
            sampler=dict(type='InfiniteSampler'),
            dataset=dict(type='LabelMapDataset', dataset=rows, video=model.get('video')),
        ),
        train_cfg=dict(
            type='IterBasedTrainLoop',
            max_iters=max_iters or min(max(steps, _LEAST_STEPS), _MOST_STEPS),
        ),
        optim_wrapper=dict(optimizer=optimizer),
        param_scheduler=dict(type='WarmupCosineLR', warmup_ratio=0.03, by_epoch=False),
        default_hooks=dict(
            logger=dict(type='LoggerHook', interval=100),
            checkpoint=dict(type='CheckpointHook', by_epoch=False, interval=1000, max_keep_ckpts=1),
        ),
        work_dir=os.path.join(cfg.get('work_dir') or '', 'head'),
        resume=True,  # the model may have failed after its head; other settings are refused
    )
    return Config({key: cfg[key] for key in _SHARED if key in cfg} | stage)


def _weighted_loss(shares: Sequence[float]) -> dict[str, Any]:
    """Weights rare classes up, or a head never learns to find pedestrians or signs."""
    return dict(
        type='mmseg.CrossEntropyLoss',
        class_weight=[max(share, 1e-4) ** -0.5 for share in shares],
        reduction='sum',  # mmsegmentation's weighted mean fails on an ignored pixel
        loss_weight=1 / math.prod(MASK_SIZE),
    )
