import sys

import numpy as np
import pytest
import torch
from mmengine.config import Config
from mmengine.registry import DefaultScope
from mmengine.structures import PixelData
from PIL import Image
from scipy.stats import pearsonr
from torch.testing import assert_close

from hopmm import UserError
from hopmm.apis import runs
from hopmm.config.loading import load_config
from hopmm.media.images import read_frame
from hopmm.models.checkpoints.folder import Checkpoint, save_checkpoint
from hopmm.models.efficient.segmentation import EncoderBackbone
from hopmm.models.pretrained.modules import load_pretrained
from hopmm.models.pretrained.openmmlab import read_model_config
from hopmm.models.tiny import shrink
from hopmm.registry import DATASETS, MODELS
from hopmm.structures import Sample
from hopmm.utils.compat.openmmlab import import_toolbox
from tests.helpers import (
    PAPER_PARTS,
    ROOT,
    build,
    frame,
    logged,
    mixed_batch,
    needs_base,
    run_program,
)
from tests.layouts import write_cityscapes
from tools.dataset_converters.cityscapes import convert_labels

CITYSCAPES = 'semantic_llava-1.5-7b_cityscapes'
AFFINITY = 'affinity_llava-1.5-7b_lingoqa'
EFFICIENT = 'efficient-hop_llava-1.5-7b_lingoqa'
OFFICIAL = 'mask2former/mask2former_r50_8xb2-90k_cityscapes-512x1024.py'


def tiny(name, **options):
    return build(shrink(load_config(name).model), **options)


@pytest.fixture(scope='module')
def stages(tmp_path_factory):
    """Both heads, saved from a tiny encoder that lies in a folder; and a config that uses them."""
    root = tmp_path_factory.mktemp('stages')
    for seed in (0, 1):
        tiny('llava-1.5-7b_lingoqa', seed=seed).encoder.tower.model.save_pretrained(
            root / f'clip{seed}'
        )
    encoder = dict(type='CLIPEncoder', pretrained=str(root / 'clip0'))
    models, cfg = {}, shrink(load_config(EFFICIENT).model)
    cfg['encoder'] = encoder
    for hint, name in (('affinity', AFFINITY), ('semantic', CITYSCAPES)):
        stage = shrink(load_config(name).to_dict()['model'])
        stage.get('backbone', stage)['encoder'] = encoder
        models[hint] = build(Config({'model': stage}).model)
        save_checkpoint(root / hint, models[hint], {'config': {'model': stage}})
        cfg['hints'][hint].update(pretrained=str(root / hint), architecture=None)
    return models, cfg


def inputs_of(module):
    seen = []
    module.register_forward_pre_hook(
        lambda _, args, kwargs: seen.append(args or kwargs), with_kwargs=True
    )
    return seen


@torch.no_grad()
def test_each_head_gets_the_same_features_in_its_stage_and_inside_hop(stages, toy_data):
    models, cfg = stages
    segmentor, hop = models['semantic'], build(cfg)
    with DefaultScope.overwrite_default_scope('hopmm'):
        item = DATASETS.build(load_config(CITYSCAPES).val_dataloader.dataset)[0]
    in_stage, in_hop = inputs_of(segmentor.neck), inputs_of(hop.hints.semantic.head.model.neck)
    queries = inputs_of(segmentor.decode_head.transformer_decoder.post_norm)
    segmentor.test_step({key: [value] for key, value in item.items()})
    sample = Sample('Go?', [read_frame(item['data_samples'].img_path)])
    visual, hints = hop.compute_tokens([sample])

    (stage_maps,), (hop_maps,) = in_stage[0][0], in_hop[0][0]
    assert torch.equal(stage_maps, hop_maps)
    assert_close(hop_maps, visual.maps()[:, :, 2:6])  # a 2:1 frame fills the middle rows
    features = hop.feature_cache._entries[list(hop.feature_cache._entries)[-1]]
    assert (features['queries'][:, None] - queries[-1][0][0]).norm(dim=-1).amin(1).max() < 1e-4
    assert_close(hints['affinity'].values[0], models['affinity']([sample])[0][0])


def test_the_backbone_runs_once_a_frame_and_no_teacher_is_loaded(stages):
    model = build(stages[1], feature_cache={'max_gb': 0})
    calls = inputs_of(model.encoder.tower)
    model(mixed_batch(), mode='loss')
    assert sum(len(call['pixel_values']) for call in calls) == 4  # distinct frames
    kinds = {type(module).__module__.split('.')[0] for module in model.hints.modules()}
    assert 'transformers' not in kinds
    trained = [name for name, p in model.hints.named_parameters() if p.requires_grad]
    assert trained == ['semantic.label_embedding.weight']


@pytest.mark.parametrize('hint', ['affinity', 'semantic'])
@pytest.mark.parametrize(
    ('change', 'message'),
    [
        ({'layer': -1}, r'layer -2 \(.*clip0\), and this one has -1'),
        ({'view': 'stretch'}, 'view mode pad.* has mode stretch'),
        ({'pretrained': 'clip1'}, r'weights \w+ \(.*clip0\), and this one has \w+ \(.*clip1\)'),
    ],
)
def test_a_head_of_another_encoder_is_refused(stages, hint, change, message):
    cfg = stages[1]
    if 'pretrained' in change:
        change = {'pretrained': cfg['encoder']['pretrained'].replace('clip0', 'clip1')}
    cfg = cfg | {'encoder': cfg['encoder'] | change, 'hints': {hint: cfg['hints'][hint]}}
    with pytest.raises(
        UserError, match=f'model.hints.{hint}: .*trained on an encoder with {message}'
    ):
        build(cfg)


HEADS = {
    'affinity': dict(type='DistilledAffinity', pretrained=f'work_dirs/{AFFINITY}'),
    'semantic': dict(type='HeadSemantic', pretrained=f'work_dirs/{CITYSCAPES}'),
    'scene': dict(
        type='SceneWords',
        sources=dict(own=dict(type='HeadSegmenter', pretrained=f'work_dirs/{CITYSCAPES}')),
    ),
}


@pytest.mark.parametrize('name', HEADS)
def test_a_head_on_a_tower_that_trains_answers_but_does_not_train(name):
    model = build(shrink(PAPER_PARTS | dict(hints={name: HEADS[name]})))
    model.check_training()
    next(model.encoder.parameters()).requires_grad_()
    samples = mixed_batch()[:1]
    assert model(samples, mode='predict', max_new_tokens=1)
    with torch.no_grad():
        assert model(samples, mode='loss')['loss'].isfinite()
    with pytest.raises(UserError, match=f'model.hints.{name}: .*the tower trains'):
        model(samples, mode='loss')


@needs_base
@pytest.mark.parametrize('options', [dict(freeze=False), dict(lora=dict(r=2))])
def test_a_bases_tower_may_train_under_no_head(base_folder, options):
    hints = shrink(PAPER_PARTS | dict(hints={'scene': HEADS['scene']}))['hints']
    cfg = dict(type='HoP', base=base_folder('qwen3_5'), hints=hints)
    with pytest.raises(UserError, match=r'model.hints.scene: sources.own: .*the tower trains'):
        build(cfg | dict(encoder=options)).check_training()
    tower = dict(type='VLMEncoder', pretrained=base_folder('qwen3_5'))
    hints['scene']['sources']['own']['encoder'] = tower
    build(cfg | dict(encoder=options)).check_training()  # the head has a frozen tower of its own
    backbone = EncoderBackbone(tower | options)
    load_pretrained(backbone)
    with pytest.raises(UserError, match='must be frozen'):
        backbone(torch.zeros(1, 3, 32, 32))


def test_a_head_does_not_train_on_from_a_checkpoint_with_a_trained_tower(stages, tmp_path):
    cfg = stages[1] | dict(hints={}, fusion=None)
    tuned, model = build(cfg), build(stages[1])
    tuned.encoder.requires_grad_()
    save_checkpoint(tmp_path / 'run', tuned, {'config': {'model': cfg}})
    Checkpoint.open(tmp_path / 'run').load_into(model, stages[1], allow_new_hints=True)
    with pytest.raises(UserError, match='the checkpoint has a trained tower'):
        model.check_training()


def test_a_missing_or_swapped_head_is_named(stages):
    cfg = stages[1]
    for source, message in (
        ('gone', 'train_stages'),
        (cfg['hints']['affinity']['pretrained'], 'no decode_head'),
    ):
        with pytest.raises(UserError, match=message):
            build(cfg | {'hints': {'semantic': dict(type='HeadSemantic', pretrained=source)}})


def test_an_unfinished_head_is_refused(stages, tmp_path):
    models, cfg = stages
    meta = Checkpoint.open(cfg['hints']['affinity']['pretrained']).meta
    save_checkpoint(tmp_path / 'iter_5', models['affinity'], meta | {'iter': 5, 'max_iters': 9})
    (tmp_path / 'last_checkpoint').write_text(str(tmp_path / 'iter_5'))
    with pytest.raises(UserError, match='has made 5 of its 9 steps'):
        build(
            cfg | {'hints': {'affinity': dict(type='DistilledAffinity', pretrained=str(tmp_path))}}
        )


def test_deformable_attention_gets_fp32_under_bf16(stages, toy_data, tmp_path, monkeypatch):
    ops = sys.modules['mmcv.ops.multi_scale_deform_attn']
    real, calls = ops.multi_scale_deformable_attn_pytorch, []

    def without_a_bf16_kernel(*tensors):
        if torch.is_autocast_enabled('cpu') or any(t.dtype == torch.bfloat16 for t in tensors):
            raise RuntimeError('"ms_deform_attn_forward_cuda" not implemented for BFloat16')
        calls.append(torch.is_grad_enabled())
        return real(*tensors)

    monkeypatch.setattr(ops, 'multi_scale_deformable_attn_pytorch', without_a_bf16_kernel)
    assert build(stages[1], precision='bf16')(mixed_batch(), mode='loss')['loss'].isfinite()
    assert calls and not any(calls)
    options = {'work_dir': str(tmp_path), 'precision': 'bf16', 'train_cfg.max_iters': 1}
    cfg = load_config('semantic_smolvlm-256m_camvid', options)
    cfg.model = shrink(cfg.model)
    runs.train(cfg)
    assert any(calls) and logged(tmp_path, 'mIoU')


@pytest.mark.skipif(not torch.cuda.is_available(), reason='needs a GPU')
def test_the_head_on_a_gpu_equals_the_cpus(stages):
    model = build(stages[1])
    expected = model.compute_tokens(mixed_batch())[1]['affinity'].values
    model.cuda().feature_cache.clear()
    hints = model.compute_tokens(mixed_batch())[1]
    assert hints['semantic'].values.isfinite().all()
    assert_close(hints['affinity'].values.cpu(), expected, atol=2e-2, rtol=2e-2)


@torch.no_grad()
def test_distillation_is_by_cosine_and_scores_leave_the_padding_out(stages):
    model, sample = stages[0]['affinity'], Sample('?', [frame(0, 40, 80)])
    ((student, teacher),) = model([sample])
    cosines = torch.cosine_similarity(student, teacher)
    assert_close(model([sample], mode='loss')['loss'], 1 - cosines.mean())
    (scores,) = model([sample], mode='predict')[0]['frames']
    assert scores['cosine'] == pytest.approx(cosines[16:48].mean().item(), abs=1e-5)
    maps = [torch.cosine_similarity(x[16:48, None], x[16:48], dim=-1) for x in (student, teacher)]
    expected = np.mean([pearsonr(a, b)[0] for a, b in zip(*maps, strict=True)])
    assert scores['map_correlation'] == pytest.approx(expected, abs=1e-4)


def test_the_cityscapes_config_is_mmsegs_own_recipe():
    ours = load_config(CITYSCAPES)
    path = next(iter(import_toolbox('mmseg').__path__)) + f'/../.mim/configs/{OFFICIAL}'
    official = Config.fromfile(path)
    head = read_model_config(f'mmseg::{OFFICIAL}')['decode_head']
    heads = []
    for cfg in (
        ours.model.decode_head,
        head | {'type': 'mmseg.Mask2FormerHead', 'in_channels': [256] * 4},
    ):
        torch.manual_seed(0)
        heads.append(MODELS.build(Config({'head': cfg}).head))
    assert_close(heads[0].state_dict(), heads[1].state_dict())

    from mmseg.structures import SegDataSample

    sample = SegDataSample(gt_sem_seg=PixelData(data=torch.randint(3, (1, 32, 32))))
    maps, losses = [torch.randn(1, 256, side, side) for side in (8, 4, 2, 2)], []
    for each in heads:
        torch.manual_seed(0)
        with torch.no_grad():
            losses.append(each.loss(maps, [sample], None))
    assert_close(*losses)

    def steps(cfg):
        return [
            step | {key: step[key].rpartition('.')[2] for key in step if key.endswith('type')}
            for step in cfg.train_dataloader.dataset.pipeline
        ]

    assert steps(ours) == steps(official)
    assert ours.train_cfg == official.train_cfg
    assert ours.train_dataloader.batch_size == official.train_dataloader.batch_size
    assert ours.optim_wrapper.optimizer.items() <= official.optim_wrapper.optimizer.items()
    assert ours.optim_wrapper.clip_grad.items() <= official.optim_wrapper.clip_grad.items()
    assert set(ours.param_scheduler.items()) <= set(official.param_scheduler[0].items())


def test_the_converter_gives_cityscapes_train_ids(tmp_path):
    root = write_cityscapes(tmp_path)
    source = next(root.glob('gtFine/train/*/*'))
    Image.fromarray(np.arange(34, dtype=np.uint8)[None]).save(source)
    assert convert_labels(root) == (4, 4) and convert_labels(root) == (0, 4)
    target = source.with_name(source.name.replace('labelIds', 'labelTrainIds'))
    ids = np.asarray(Image.open(target))[0]
    names = dict(enumerate(import_cityscapes().METAINFO['classes']))
    assert [names.get(ids[n]) for n in (0, 7, 9, 17, 18, 23, 24, 26, 29, 33)] == [
        *(None, 'road', None, 'pole', None, 'sky', 'person', 'car', None, 'bicycle')
    ]
    assert sorted(set(ids)) == [*range(19), 255]

    target.unlink()
    Image.new('RGB', (4, 4)).save(source)
    with pytest.raises(UserError, match=f'{source.name} is not one channel'):
        convert_labels(root)
    with pytest.raises(UserError, match='has no gtFine'):
        convert_labels(root / 'gtFine')


def import_cityscapes():
    import_toolbox('mmseg')
    return DATASETS.get('mmseg.CityscapesDataset')


def test_the_held_out_drive_is_in_neither_heads_training(toy_data):
    import_toolbox('mmseg')
    for stage in ('affinity', 'semantic'):
        cfg = load_config(f'{stage}_smolvlm-256m_camvid')
        for loader, drive in ((cfg.train_dataloader, '0001TP'), (cfg.val_dataloader, '0006R0')):
            with DefaultScope.overwrite_default_scope('hopmm'):
                dataset = DATASETS.build(loader.dataset)
            assert len(dataset) == 2 and all(drive in str(dataset.get_data_info(i)) for i in (0, 1))
    assert 11 not in dataset[0]['data_samples'].gt_sem_seg.data


@pytest.mark.slow
def test_cityscapes_trains_and_evaluates_in_two_processes(toy_data, tmp_path):
    options = ['--tiny', '--work-dir', tmp_path, '--cfg-options', 'train_cfg.max_iters=2']
    options += [f'{stage}_dataloader.num_workers=0' for stage in ('train', 'val', 'test')]
    done = run_program('bash', 'tools/dist_train.sh', CITYSCAPES, 2, *options)
    assert done.returncode == 0, done.stderr
    done = run_program(sys.executable, 'tools/test.py', CITYSCAPES, tmp_path, *options)
    assert f'"mIoU": {logged(tmp_path, "mIoU")[0]}' in done.stdout, done.stderr


@pytest.mark.slow
def test_one_script_runs_the_three_stages_and_skips_those_that_are_done(toy_data, tmp_path):
    name = 'efficient-hop_smolvlm-256m_camvid'
    command = [sys.executable, ROOT / 'tools/train_stages.py', name, '--tiny']
    command += [
        '--cfg-options',
        'train_cfg.max_iters=1',
        'model.encoder.view=pad',
        'model.fusion.balance=True',
    ]
    done = run_program(*command, cwd=tmp_path)
    assert done.stdout == f'work_dirs/{name}_tiny\n', done.stderr
    frozen = Checkpoint.open(tmp_path / done.stdout.strip()).meta['frozen']
    assert 'semantic_smolvlm-256m_camvid_tiny' in frozen['hints.semantic.head']['source']
    again = run_program(*command, cwd=tmp_path)
    assert again.stderr.count('skipped') == 3 and 'Training' not in again.stderr
