"""mmdet's and mmsegmentation's models as sources, against the toolboxes' own inference."""

import re

import numpy as np
import pytest
import torch
from mmengine.config import Config
from mmengine.registry import DefaultScope

from hopmm import HoPInferencer
from hopmm.apis.export import export
from hopmm.config.loading import load_config
from hopmm.errors import UserError
from hopmm.models.pretrained.openmmlab import ToolboxModel, read_model_config
from hopmm.models.runtime.disk_cache import DiskFeatureCache
from hopmm.models.tiny import shrink
from hopmm.structures import Sample
from hopmm.utils.compat.mmengine_import import find_package_config
from hopmm.utils.compat.openmmlab import import_toolbox
from tests.helpers import frame
from tests.models.test_scene import real_sources_in_a_tiny_model, scene, seen

PICTURE = frame(0, 96, 160)
RTMDET = 'mmdet::rtmdet/rtmdet_tiny_8xb32-300e_coco.py'
R18 = {'model.backbone.depth': 18, 'model.neck.in_channels': [64, 128, 256, 512]}
FEW = {'model.test_cfg.rpn.max_per_img': 20, 'model.test_cfg.rcnn.score_thr': 0}


def saved(folder, name, changes):
    """A config file whose pipeline is small, random weights, and the toolbox's own model."""
    cfg = Config.fromfile(find_package_config(name))
    cfg.merge_from_dict(changes)
    for step in (*cfg.test_dataloader.dataset.pipeline, *cfg.test_pipeline):
        step.update({key: (128, 128) for key in ('scale', 'size') if key in step})
    cfg.dump(folder / 'config.py')
    torch.manual_seed(0)
    model = ToolboxModel(read_model_config(str(folder / 'config.py')), None).model
    for norm in filter(lambda each: hasattr(each, 'running_mean'), model.modules()):
        norm.train().momentum = 1  # so that a random model's scores differ from place to place
    with torch.no_grad():  # on blocks like the picture's, or its features would be far out of range
        model.extract_feat(
            torch.randn(4, 3, 16, 16).repeat_interleave(8, 2).repeat_interleave(8, 3)
        )
    for layer in getattr(getattr(model, 'bbox_head', None), 'rtm_reg', ()):
        layer.bias.fill_(2)  # or its boxes would have no size
    if sizes := getattr(getattr(model, 'bbox_head', None), 'wh_head', None):
        sizes[-1].bias.fill_(4)
    torch.save({'state_dict': model.state_dict()}, folder / 'weights.pth')
    model.cfg = cfg
    files = dict(architecture=str(folder / 'config.py'), pretrained=str(folder / 'weights.pth'))
    return dict(files, min_score=0), model.eval()


@pytest.mark.parametrize(
    ('name', 'changes'),
    [
        (RTMDET, {'model.test_cfg.nms_pre': 100, 'model.test_cfg.max_per_img': 20}),
        ('mmdet::faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py', R18 | FEW),
        ('mmdet::centernet/centernet_r18_8xb16-crop512-140e_coco.py', {}),  # it reads `border`
    ],
)
def test_a_detector_finds_what_mmdets_own_inference_does(name, changes, tmp_path):
    source, model = saved(tmp_path, name, changes)
    with DefaultScope.overwrite_default_scope('mmdet'):
        infer = import_toolbox('mmdet', 'apis').inference_detector
        expected = infer(model, PICTURE.pixels[..., ::-1].copy()).pred_instances
    boxes = (expected.bboxes / torch.tensor([160, 96] * 2)).clamp(0, 1)
    is_seen = (boxes[:, 2:] > boxes[:, :2]).all(dim=1)

    cfg = load_config('smolvlm-256m_camvid', {'precision': 'fp32'})
    cfg.model = {
        **shrink(cfg.model),
        'hints': dict(scene=scene(mine=dict(source, type='MMDetDetector'))),
    }
    export(cfg, tmp_path / 'out')
    for file in ('config.py', 'weights.pth'):
        (tmp_path / file).unlink()
    (found,), _ = seen(HoPInferencer(tmp_path / 'out').model, Sample('?', [PICTURE]))
    classes = import_toolbox('mmdet', 'datasets').CocoDataset.METAINFO['classes']
    assert found and [f.label for f in found] == [classes[n] for n in expected.labels[is_seen]]
    assert np.allclose([f.box for f in found], boxes[is_seen], atol=1e-5)
    assert np.allclose([f.score for f in found], expected.scores[is_seen], atol=1e-6)


def test_a_segmenter_finds_what_mmsegs_own_inference_does(tmp_path):
    source, model = saved(tmp_path, 'mmseg::fcn/fcn_r18-d8_4xb2-80k_cityscapes-512x1024.py', {})
    picture = frame(0, 184, 320).pixels[:180]
    with DefaultScope.overwrite_default_scope('mmseg'):
        infer = import_toolbox('mmseg', 'apis').inference_model
        expected = infer(model, picture[..., ::-1].copy()).pred_sem_seg.data[0].numpy()
    tiny = real_sources_in_a_tiny_model(mine=dict(source, type='MMSegSegmenter'))
    (found,), _ = seen(tiny, Sample('?', [type(PICTURE)(picture)]))
    classes = import_toolbox('mmseg', 'datasets').CityscapesDataset.METAINFO['classes']
    agreeing = sum((expected[f.mask] == classes.index(f.label)).sum() for f in found)
    assert len({f.label for f in found}) > 1 and agreeing > 0.98 * expected.size
    with pytest.raises(UserError, match='MMDetDetector takes a model of mmdet'):
        real_sources_in_a_tiny_model(mine=dict(source, type='MMDetDetector'))


def test_the_cache_follows_a_config_files_pipeline_and_not_the_words(tmp_path):
    source, _ = saved(tmp_path, RTMDET, {'model.test_cfg.nms_pre': 100})

    def count_folders(**options):
        model = real_sources_in_a_tiny_model(mine=dict(source, type='MMDetDetector', **options))
        model.feature_cache = DiskFeatureCache(model, tmp_path)
        model.feature_cache.is_writing = True
        seen(model, Sample('?', [PICTURE]))
        return len(list(tmp_path.glob('v1/MMDetDetector-*')))

    assert count_folders() == count_folders(names=dict(person='walker')) == 1
    config = tmp_path / 'config.py'
    config.write_text(re.sub(r'128,\s+128,', '96, 96,', config.read_text()))
    assert count_folders() == 2


def test_mmcvs_ops_follow_their_definitions_without_its_kernels():
    import_toolbox('mmdet')
    from mmcv import ops

    boxes = torch.tensor([[0.0, 0, 10, 10], [0, 0, 10, 6], [0, 6, 10, 10]])  # IoUs 0.6 and 0.4
    assert ops.nms(boxes, torch.tensor([0.9, 0.8, 0.7]), 0.5)[1].tolist() == [0, 2]
    ramp = torch.arange(8.0).expand(1, 1, 8, 8)  # a pixel's centre is at its index plus a half
    pooled = ops.RoIAlign((1, 2), spatial_scale=0.5)(ramp, torch.tensor([[0.0, 4, 4, 12, 12]]))
    assert pooled.flatten().tolist() == pytest.approx([2.5, 4.5])
    maps = torch.randn(1, 2, 6, 6)
    for kind, gate in {ops.DeformConv2dPack: 1, ops.ModulatedDeformConv2dPack: 0.5}.items():
        layer = kind(2, 3, 3, stride=2, padding=1)  # its offsets start at zero
        plain = torch.nn.functional.conv2d(maps, layer.weight, stride=2, padding=1)
        assert torch.allclose(layer(maps), gate * plain, atol=1e-5)
