"""What loader workers and threads prepare, and that it changes no result."""

import hashlib
import pickle
import threading
from collections import Counter
from dataclasses import replace
from multiprocessing.reduction import ForkingPickler
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from mmengine.hooks import Hook
from PIL import Image
from torch.testing import assert_close
from torch.utils.data import DataLoader

from hopmm import HoPInferencer
from hopmm.apis import runs
from hopmm.apis.caching import fill_cache
from hopmm.config.loading import load_config
from hopmm.datasets import QADataset, transforms
from hopmm.datasets.toy import write_toy_table
from hopmm.engine import HoPRunner
from hopmm.engine.batches import PreparingLoader, in_shared_memory
from hopmm.models import Hint
from hopmm.models.runtime import MemoryFeatureCache, build_model
from hopmm.models.tiny import shrink
from hopmm.registry import HINTS, TRANSFORMS
from hopmm.structures import Frame, Sample, Tokens
from tests.helpers import (
    PAPER_PARTS,
    build,
    frame,
    logged,
    mixed_batch,
    needs_qwen3_vl,
    read_rows,
    tiny_config,
    tiny_model,
    write_rows,
)


@pytest.fixture
def work(monkeypatch):
    """How often each thread of this process resizes or hashes a frame."""
    counts = Counter()

    def counted(kind, function):
        def run(*args, **kwargs):
            counts[kind, threading.current_thread() is threading.main_thread()] += 1
            return function(*args, **kwargs)

        return run

    monkeypatch.setattr(Image.Image, 'resize', counted('resize', Image.Image.resize))
    hashes = SimpleNamespace(sha256=counted('hash', hashlib.sha256))
    monkeypatch.setattr('hopmm.media.frame.hashlib', hashes)
    return counts


def train(cfg, *hooks):
    runner = HoPRunner.from_cfg(cfg)
    for hook in hooks:
        runner.register_hook(hook)
    runner.train()
    return runner


def config(table, folder, workers, **options):
    loaders = {f'{stage}_dataloader.num_workers': workers for stage in ('train', 'test')}
    schedule = {'train_cfg.max_epochs': 2, 'train_cfg.global_batch_size': 6}
    no_validation = dict.fromkeys(['val_cfg', 'val_dataloader', 'val_evaluator'])
    return tiny_config(table, folder, {**loaders, **schedule, **no_validation, **options})


def test_the_training_process_neither_resizes_nor_hashes_a_frame(tmp_path, work):
    scenes = write_toy_table(tmp_path, 'toy', scenes=12)
    rows = list({str(row['images']): row for row in read_rows(scenes)}.values())
    table, counts = write_rows(tmp_path / 'twelve.jsonl', rows), {}

    class Count(Hook):
        def before_train_epoch(self, runner):
            work.clear()

    for workers in (0, 1):
        one_step = {'train_cfg.max_epochs': 1, 'train_cfg.global_batch_size': 12}
        cfg = config(table, tmp_path / str(workers), workers, **one_step)
        cfg.model = shrink(PAPER_PARTS)
        train(cfg, Count())
        counts[workers] = dict(work)
    assert counts == {0: {('resize', True): 36, ('hash', True): 12}, 1: {}}
    assert logged(tmp_path / '0') == logged(tmp_path / '1')


class Rewrite(Hook):
    def before_train_iter(self, runner, batch_idx, data_batch):
        first, second, *others = data_batch
        mirrored = [Frame(each.pixels[:, ::-1]) for each in second.frames]
        data_batch[:2] = replace(first, references=['Who knows?']), replace(second, frames=mirrored)
        for each in (each for sample in others for each in sample.frames):
            with pytest.raises(ValueError, match='read-only'):
                each.pixels[:8] += 10


@TRANSFORMS.register_module()
class Brighter:
    def __call__(self, results):
        return {**results, 'frames': [Frame(each.pixels + 10) for each in results['frames']]}


@HINTS.register_module()
class OwnPictures(Hint):
    """It declares one picture, which cannot be pickled, and asks for another too."""

    out_width = 3

    def __init__(self):
        super().__init__()
        self.corner = lambda frame: frame.pixels[:4, :4]

    def renderings(self, view):
        return [self.corner]

    def extract(self, context):
        both = context.images(rendering=self.corner) + context.images(4)
        return {'pixels': both.flatten(2).mT}

    def forward(self, features, context):
        return Tokens.dense(features['pixels'])


@pytest.mark.parametrize(('persistent', 'hooks'), [(False, [Rewrite()]), (True, [])])
def test_workers_change_no_loss_with_hooks_plugins_and_bad_rows(tmp_path, persistent, hooks):
    rows = read_rows(write_toy_table(tmp_path, 'toy', scenes=4))
    (tmp_path / 'cut.png').write_bytes(b'\x89PNG')
    table = write_rows(tmp_path / 'rows.jsonl', [{**rows[0], 'images': ['cut.png']}, *rows[1:]])
    for workers in (0, 1):
        options = {
            'model.hints.own': dict(type='OwnPictures'),
            'train_dataloader.dataset.max_bad_rows': 1,
            'train_dataloader.dataset.pipeline': [dict(type='LoadFrames'), dict(type='Brighter')],
            'train_dataloader.persistent_workers': persistent and workers > 0,
        }
        runner = train(config(table, tmp_path / str(workers), workers, **options), *hooks)
    assert len(logged(tmp_path / '0')) == 4 and logged(tmp_path / '0') == logged(tmp_path / '1')
    assert any(isinstance(row, Sample) for row in next(iter(runner.train_dataloader)))


def test_workers_change_no_answer_or_probe(toy_table, tmp_path):
    scores = []
    for workers in (0, 1):
        out = {'out_file': str(tmp_path / f'{workers}.jsonl'), 'log_prob': True, 'probe': True}
        options = {f'test_cfg.{key}': value for key, value in out.items()}
        scores.append(runs.test(config(toy_table, tmp_path, workers, **options), pretrained=True))
    assert scores[0] == scores[1]
    assert read_rows(tmp_path / '0.jsonl') == read_rows(tmp_path / '1.jsonl')


def pictures_made(model, table):
    loader = DataLoader(QADataset(table), batch_size=12, num_workers=1, collate_fn=list)
    (loaded,) = PreparingLoader(model, with_answers=True)(loader)
    return loaded.batch


@pytest.mark.parametrize('precision', ['fp32', 'bf16'])
def test_workers_skip_what_is_on_disk(toy_table, tmp_path, precision):
    options = {'feature_cache.folder': str(tmp_path / 'features'), 'precision': precision}
    cfg = config(toy_table, tmp_path, 1, **options)

    def count():
        model = build(cfg.model, cfg.randomness.seed, precision=precision, feature_cache=cache)
        return len(pictures_made(model, toy_table).pictures.made)

    cache = cfg.feature_cache
    assert count() == 4 * 3  # frames, and parts; the three questions about each share them
    fill_cache(cfg, ['train'])
    assert count() == 0


def test_workers_see_what_the_memory_cache_gains_and_loses(toy_table):
    model, dataset = tiny_model(), QADataset(toy_table)
    loader = DataLoader(dataset, 12, num_workers=1, collate_fn=list, persistent_workers=True)
    preparing = PreparingLoader(model, with_answers=True)

    def count():
        (loaded,) = preparing(loader)
        return len(loaded.batch.pictures.made)

    assert count() == 12
    model([dataset[0]])
    assert count() == 9
    model.feature_cache.clear()
    assert count() == 12


def test_features_that_go_between_preparing_and_the_step_are_made_again():
    model, samples = tiny_model(), mixed_batch()
    expected = model(samples)
    batch = model.preparer()(samples, with_answers=True)
    assert not batch.pictures.made
    model.feature_cache = MemoryFeatureCache()
    assert torch.equal(model(batch), expected)


@pytest.mark.parametrize(
    'name',
    [
        'hop_llava-1.5-7b_lingoqa',
        'hop-scene_smolvlm-256m_camvid2',
        pytest.param('hop_qwen3-vl-2b_lingoqa', marks=needs_qwen3_vl),
    ],
)
def test_shipped_parts_declare_every_picture_that_they_use(name, work):
    model = tiny_model(load_config(name).to_dict()['model'])
    model.feature_cache.max_bytes = 0
    expected = model(mixed_batch())
    preparer = pickle.loads(pickle.dumps(model.preparer()))  # as under `spawn`
    batch = preparer(mixed_batch(), with_answers=True)
    batch = replace(batch, pictures=replace(batch.pictures, renderings=model.preparer().renderings))
    lookups, of = [], type(batch.pictures).of

    def watched(pictures, frame, rendering):
        lookups.append((frame.digest, pictures.renderings.index(rendering)))
        return of(pictures, frame, rendering)

    work.clear()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(type(batch.pictures), 'of', watched)
        assert torch.equal(model(batch), expected)
    assert not work and set(lookups) == set(batch.pictures.made)


def test_the_inferencer_hashes_and_resizes_in_threads(toy_table, tmp_path, work):
    ask = HoPInferencer(config(toy_table, tmp_path, 0))
    for new_pictures in (2 * 4, 0):  # SigLIP resizes twice
        work.clear()
        ask([frame(1).pixels, frame(2).pixels], ['Go?', 'Why?'], 1)
        assert work == Counter({('hash', False): 2, ('resize', False): new_pictures})


@pytest.mark.parametrize('pipeline', [None, [transforms.LoadFrames(), dict]])
def test_a_batch_reads_each_clip_once_and_its_frames_stay_read_only(toy_table, pipeline):
    loader = DataLoader(QADataset(toy_table, pipeline), 12, num_workers=1, collate_fn=list)
    for loaded in (*PreparingLoader(tiny_model(), with_answers=True)(loader), *loader):
        frames = {sample.frames[0] for sample in loaded}
        assert len(frames) == 4 and not any(each.pixels.flags.writeable for each in frames)


@pytest.mark.parametrize('has_room', [True, False])
def test_arrays_of_any_kind_cross_whole_with_or_without_shared_memory(has_room, monkeypatch):
    def refuse(_):
        raise RuntimeError('unable to allocate shared memory')

    if not has_room:
        monkeypatch.setattr(torch.Tensor, 'share_memory_', refuse)
    values = np.random.default_rng(0).random((3, 5, 7))
    arrays = [
        values.astype(np.uint8),
        values,
        values.T,
        values[:, ::2],
        values[:0],
        values[0, 0, 0],
    ]
    for content in arrays, []:
        message = ForkingPickler.dumps(in_shared_memory(content))
        for got, sent in zip(pickle.loads(message), content, strict=True):
            np.testing.assert_array_equal(got, sent, strict=True)


@pytest.mark.skipif(not torch.cuda.is_available(), reason='needs a GPU')
@pytest.mark.parametrize('on_device', [False, True])
def test_on_cuda_a_batch_is_pinned_and_its_way_to_the_llm_never_waits(toy_table, on_device):
    cfg = shrink(dict(PAPER_PARTS, hints={**PAPER_PARTS['hints'], 'semantic': None}))
    model = build_model(cfg, 'cuda', 'fp32', dict(on_device=on_device)).eval()
    batch = pictures_made(model, toy_table)
    assert all(picture.is_pinned() for picture in batch.pictures.made.values())
    torch.cuda.set_sync_debug_mode('error')
    try:
        computed, cached = (model(batch, mode='embed')['inputs_embeds'] for _ in range(2))
    finally:
        torch.cuda.set_sync_debug_mode('default')
    model.feature_cache = None
    assert_close(computed, cached)
    assert_close(computed, model(list(batch), mode='embed')['inputs_embeds'])
