"""From annotations to a model that answers from frames alone, and hint dropout."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from hopmm import HoPInferencer
from hopmm.apis.dry_run import dry_run
from hopmm.apis.export import export
from hopmm.apis.questions import generate_questions
from hopmm.apis.runs import train
from hopmm.config.loading import load_config
from hopmm.datasets import LabelMapDataset
from hopmm.errors import HopmmWarning, UserError
from hopmm.media.images import read_frame
from hopmm.models import Detector
from hopmm.models.checkpoints.folder import Checkpoint
from hopmm.models.tiny import shrink
from hopmm.readers.findings import Finding
from hopmm.readers.findings.masks import IGNORED, paint_label_map
from hopmm.registry import SOURCES
from hopmm.structures import Sample
from tests.helpers import error_of, frame, needs_base, output_of, read_rows, tiny_config, tiny_model
from tests.layouts import write_toy_coco, write_video

OWN_HEAD = 'efficient-hop-scene_smolvlm-256m_camvid2'
QUICK = {'train_cfg.max_iters': 1, 'train_cfg.global_batch_size': 2, 'val_dataloader': None}


@pytest.fixture(scope='module')
def table(tmp_path_factory):
    coco = write_toy_coco(tmp_path_factory.mktemp('coco'))
    generate_questions(coco, out := coco.with_name('generated.jsonl'))
    return out


def config(table, work_dir, steps=2, name=OWN_HEAD, **options):
    return tiny_config(table, work_dir, {**QUICK, 'train_head.max_iters': steps, **options}, name)


def head_in(checkpoint):
    weights = load_file(Checkpoint.open(checkpoint).weights_file)
    return {
        name.split('decode_head.')[1]: x for name, x in weights.items() if 'decode_head.' in name
    }


def assert_same_head(first, second):
    torch.testing.assert_close(head_in(first), head_in(second), rtol=0, atol=0)
    assert head_in(first)


def test_boxes_are_painted_with_the_nearest_in_front_and_doubt_ignored():
    findings = [
        Finding('Car', box=(0, 0, 0.25, 1), distance=20),
        Finding('bus', box=(0, 0, 0.5, 1), distance=5),
        Finding('Car', box=(0.5, 0, 0.6, 1)),
        Finding('DontCare', box=(0.9, 0, 1, 1)),
    ]
    labels = paint_label_map(findings, ['unlabelled', 'bus', 'car'])
    assert labels[0, [10, 170, 250, 310]].tolist() == [1, 2, 0, IGNORED]


def test_a_head_sees_each_training_frame_once_and_no_other(table):
    rows = dict(type='QADataset', ann_file=str(table), without_share=0.3)
    frames = LabelMapDataset(rows)
    shown = {frames.dataset.get_data_info(n)['footage'] for n in range(len(frames.dataset))}
    assert len(frames) == len(shown) < len({row['images'][0] for row in read_rows(table)})
    assert frames.metainfo['classes'] == ['unlabelled', 'car', 'pedestrian', 'traffic light']
    assert frames[0]['inputs'].shape == (3, 240, 320)


def test_one_command_trains_the_head_and_the_model_then_holds_it(table, toy_table, tmp_path):
    first = train(config(table, tmp_path / 'first'))
    assert_same_head(first, tmp_path / 'first/head')
    shutil.rmtree(tmp_path / 'first/head')

    longer = config(table, tmp_path / 'first', resume=True)
    assert train(longer) == first and not (tmp_path / 'first/head').exists()
    second = config(toy_table, tmp_path / 'second', load_from=str(first))
    assert 'in order' in dry_run(second)
    assert_same_head(first, written := train(second))
    (saved,) = (tmp_path / 'first').glob('*.py')
    again = train(load_config(saved, {'work_dir': str(tmp_path / 'again'), 'resume': False}))
    assert_same_head(again, tmp_path / 'again/head')

    assert export(written, tmp_path / 'export') < 1e-3
    assert_same_head(first, tmp_path / 'export')
    model = HoPInferencer(tmp_path / 'export').model
    model.hints.scene.sources.head.min_score = 0
    _, hints = model.compute_tokens([Sample('Go?', [frame(0)])])
    assert hints['scene'].details[0].startswith(' Detected:')


def test_a_head_is_not_reused_for_other_rows_and_needs_findings(table, toy_table, tmp_path):
    with pytest.raises(UserError, match='no training row has any'):
        train(config(toy_table, tmp_path))
    with pytest.raises(UserError, match='max_iters'):
        train(config(table, tmp_path, **{'train_cfg.max_iters': 0}))
    with pytest.raises(UserError, match='head/iter_2 was trained with samples'):
        train(config(table, tmp_path, **{'train_dataloader.dataset.share': 0.5}))
    with pytest.raises(UserError, match='needs `pretrained`'):
        train(config(table, tmp_path, train_head=None))


def test_an_untrained_head_says_nothing_rather_than_noise():
    model = tiny_model(load_config(OWN_HEAD).model)
    with pytest.warns(HopmmWarning, match='has not been trained'):
        assert model.compute_tokens([Sample('Go?', [frame(0)])])[1]['scene'].details == ['']


@needs_base
@pytest.mark.slow
@pytest.mark.parametrize(
    ('kind', 'steps', 'words'),
    # The other tiny towers have too few patches to show a pedestrian.
    [('qwen3_vl', 150, 'pedestrian on the left'), ('llava_onevision', 2, 'Detected:')],
)
def test_the_head_learns_on_a_bases_tower(table, tmp_path, base_folder, kind, steps, words):
    cfg = config(table, tmp_path, steps, 'efficient-hop-scene_custom')
    cfg.model.base = str(base_folder(kind))
    sample = Sample('Go?', [read_frame(table.parent / read_rows(table)[0]['images'][0])])
    _, hints = HoPInferencer(train(cfg)).model.compute_tokens([sample])
    assert words in hints['scene'].details[0]


class Lamps(Detector):
    """Finds a car in bright frames, and may have seen one in dim ones."""

    def read_classes(self):
        return ['car']

    def detect(self, context):
        score = torch.tensor([context.frames[0].pixels.mean() / 255]).float()
        return torch.tensor([[2.0, 8.0, 12.0, 20.0]]), score, torch.tensor([0])


def test_a_model_annotates_raw_footage_and_its_doubts_are_left_out(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(SOURCES.module_dict, 'Lamps', Lamps)
    (footage := tmp_path / 'footage').mkdir()
    for number, shade in enumerate([0, 5, 90, 100, 240, 250]):
        Image.fromarray(np.full((32, 48, 3), shade, np.uint8)).save(footage / f'x_{number}.png')
    write_video(footage / 'drive.mp4', 25, ticks=range(0, 250, 10))
    scene = dict(type='SceneWords', sources=dict(lamps=dict(type='Lamps')))
    model = shrink(
        {**load_config('smolvlm-256m_camvid').to_dict()['model'], 'hints': dict(scene=scene)}
    )
    (tmp_path / 'model.py').write_text(f'model = {model}')
    out = tmp_path / 'qa.jsonl'
    output_of(capsys, 'data', 'generate', footage, '--out', out, '--model', tmp_path / 'model.py')

    rows = [row for row in read_rows(out) if row['drive'] == 'x']
    counts = {(row['images'][0][-5], row['answer']) for row in rows if row['tag'] == 'count'}
    assert counts == {('0', '0.'), ('1', '0.'), ('4', '1.'), ('5', '1.')}
    assert {row['labelled_by'] for row in rows} == {'model-labelled'}
    names = [
        x['file_name'] for x in json.loads((tmp_path / 'qa/annotations.json').read_text())['images']
    ]
    assert len(names) > 6 and all((tmp_path / 'qa' / name).is_file() for name in names[6:])
    assert '--model-labels' in error_of(capsys, 'data', 'split', out, tmp_path / 'split')
    output_of(capsys, 'data', 'check', out, '--model-labels')


def test_hint_dropout_hides_whole_clips_in_training_only():
    words = dict(words=dict(type='DETRWords'))
    model = tiny_model(hints=words, fusion=None, hint_dropout=0.25)
    samples = [Sample('Go?', [frame(n), frame(n + 100)], ['No.']) for n in range(40)]

    def lengths(**options):
        return model.embed_frames(samples, **options).mask.sum(1).view(-1, 2)

    whole, bare = lengths(), lengths(without_hints=['words'])
    assert (whole > bare).all()
    model.train()
    dropped = lengths()
    is_hidden = (dropped == bare).all(1)
    assert (is_hidden | (dropped == whole).all(1)).all() and 4 <= is_hidden.sum() <= 18


@pytest.mark.parametrize(
    ('name', 'hint'),
    [('hop-scene-detr_smolvlm-256m_camvid2', 'scene'), ('hop_smolvlm-256m_camvid', 'semantic')],
)
def test_after_hint_dropout_a_model_runs_without_the_hints_network(toy_table, tmp_path, name, hint):
    options = {**QUICK, 'train_cfg.max_iters': 3, 'model.hint_dropout': 0.2}
    trained = train(tiny_config(toy_table, tmp_path / 'run', options, name))
    export(trained, tmp_path / 'whole')
    export(tmp_path / 'whole', tmp_path / 'lean', without_hints=[hint])
    lean, samples = HoPInferencer(tmp_path / 'lean').model, [Sample('Go?', [frame(0)], ['No.'])]
    assert hint not in lean.hints
    masked = HoPInferencer(trained).model(samples, without_hints=[hint])
    torch.testing.assert_close(lean(samples), masked, atol=1e-4, rtol=0)


def test_a_model_that_always_had_its_hint_is_not_run_without(toy_table, tmp_path):
    trained = train(tiny_config(toy_table, tmp_path, QUICK, 'hop-scene-detr_smolvlm-256m_camvid2'))
    with pytest.raises(UserError, match='train it with hint_dropout'):
        HoPInferencer(trained, without_hints=['scene'])
