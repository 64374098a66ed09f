import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from hopmm import HoPInferencer
from hopmm.apis import runs
from hopmm.apis.export import export
from hopmm.apis.stages import earlier_stages
from hopmm.config.loading import load_config
from hopmm.config.plugins import plugins_of
from hopmm.datasets.building import build_dataset
from hopmm.engine.probes import Probe
from hopmm.errors import HopmmWarning, UserError
from hopmm.media import VideoSampling
from hopmm.media.images import read_frame
from hopmm.models import ColumnFindings, Detector, Hint
from hopmm.models.checkpoints.folder import Checkpoint
from hopmm.models.tiny import shrink
from hopmm.readers import read_records
from hopmm.readers.findings.masks import MASK_SIZE
from hopmm.registry import SOURCES
from hopmm.structures import Frame, Sample, Tokens
from hopmm.testing import HintError, check_hint
from tests import pretrained
from tests.helpers import SMALL_PARTS, build, error_of, frame, output_of, tiny_model, write_rows

SCENE = 'hop-scene_smolvlm-256m_camvid2'
TEACHER = 'segmenter_dinov2-small_camvid'
CAR = dict(label='car', box=[0, 10, 12, 44])


def scene(**sources):
    return dict(type='SceneWords', sources=sources, max_tokens=300)


def model_with(**sources):
    return tiny_model(hints=dict(scene=scene(**sources)), fusion=None)


def real_sources_in_a_tiny_model(**sources):
    return build({**shrink({**SMALL_PARTS, 'hints': None}), 'hints': dict(scene=scene(**sources))})


def seen(model, *samples):
    """Each frame's findings and text."""
    hint, calls = model.hints['scene'], []
    with hint.register_forward_hook(lambda _, inputs, __: calls.append(inputs)), torch.no_grad():
        model.compute_tokens(samples)
    return hint.findings_by_frame(*calls[0]), hint.describe(*calls[0])


class TwoBoxes(Detector):
    calls = 0

    def read_classes(self):
        return ['truck', 'traffic_cone', 'kite']

    def detect(self, context):
        self.calls += 1
        boxes = torch.tensor([[0.0, 8, 14, 46], [70, 20, 78, 26], [70, 0, 78, 8], [30, 0, 40, 9]])
        return boxes, torch.tensor([0.9, 0.6, 0.9, 0.2]), torch.tensor([0, 1, 2, 0])


def test_sources_are_combined_renamed_and_cached_whatever_the_table_says():
    detector = dict(type=TwoBoxes, names=dict(truck='car', kite=None))
    model = model_with(detector=detector, own=dict(type='ColumnFindings', column='radar'))
    samples = [
        Sample('Go?', [frame(0)], fields={'Radar': [CAR | dict(distance=metres)]})
        for metres in (6, 12)
    ]
    assert seen(model, *samples)[1] == [
        f' Detected: car on the left edge; nearest car: {far} m away.'
        ' traffic cone on the right edge; nearest traffic cone: very near.'
        for far in ('6.0', '12')
    ]
    seen(model, replace(samples[0], fields={'radar': []}))
    assert model.hints['scene'].sources['detector'].calls == 1


def test_a_plugins_source_is_recorded_for_checkpoints_and_exports(monkeypatch):
    monkeypatch.setitem(SOURCES.module_dict, 'TwoBoxes', TwoBoxes)
    assert list(plugins_of(model_with(detector=dict(type='TwoBoxes')))) == [__name__]


def test_each_clip_of_a_batch_keeps_its_own_tracks():
    model = model_with(own=dict(type='ColumnFindings'))
    boxes = [[[40, 20, 46, 30], [38, 10, 48, 40]], [[38, 10, 48, 40], [40, 20, 46, 30]]]
    fields = [{'findings': [[dict(label='bus', box=b, track=1)] for b in own]} for own in boxes]
    samples = [Sample('Go?', [frame(0), frame(1)], ['No.'], fields=each) for each in fields]
    texts = seen(model, *samples)[1]
    assert [text.rpartition(' ')[2] for text in texts] == [
        'mid-range.',
        'approaching.',
        'near.',
        'receding.',
    ]
    model.check_lengths(samples, training=True)
    assert model([Sample('And without frames?', [], ['Yes.'])]).isfinite().all()


def test_a_frame_that_no_time_covers_gets_no_words_and_no_tokens():
    model = model_with(own=dict(type='ColumnFindings'))
    frames = [Frame(frame(0).pixels, time) for time in (0, 5)]
    partly, unknown = (
        Sample('Go?', frames, ['No.'], fields={'findings': [CAR | dict(time=t)]}) for t in (5, 9)
    )
    assert [bool(text) for text in seen(model, partly)[1]] == [False, True]
    with pytest.warns(HopmmWarning, match='no file or time'):
        assert model([partly, unknown]).isfinite().all()
        torch.testing.assert_close(model([unknown]), model([unknown], without_hints=['scene']))
    hint = dict(scene(own=dict(type='ColumnFindings')), wording=1)
    model = tiny_model(hints=dict(scene=hint), fusion=None)
    assert seen(model, partly)[1][0] == ' Detected: nothing.'


@pytest.mark.parametrize(
    ('file', 'cause'), [('a.png.txt', 'matches no frame'), ('a.txt', 'class 0 has no name')]
)
def test_findings_that_cannot_serve_are_refused_before_training(file, cause, tmp_path):
    Image.fromarray(frame(0).pixels).save(tmp_path / 'a.png')
    (tmp_path / 'labels').mkdir()
    (tmp_path / 'labels' / file).write_text('0 0.5 0.5 0.1 0.2')
    row = dict(images='a.png', question='Go?', answer='No.', findings='labels')
    cfg = load_config('smolvlm-256m_camvid', {'work_dir': str(tmp_path / 'run')})
    cfg.model = shrink({**cfg.model, 'hints': dict(scene=scene(own=dict(type='ColumnFindings')))})
    cfg.train_dataloader.dataset.ann_file = str(write_rows(tmp_path / 'table.jsonl', [row]))
    with pytest.raises(UserError, match=f'line 1: "findings".*{cause}'):
        runs.train(cfg)
    assert not list(tmp_path.glob('run/iter_*'))


@pytest.mark.parametrize('sampling', [None, VideoSampling()])
def test_two_drives_cannot_share_a_file_however_late_in_the_table(sampling, tmp_path):
    (tmp_path / 'labels').mkdir()
    images = [*(f'a/{number}.png' for number in range(30)), 'b/29.png']
    for number in range(30):
        (tmp_path / f'labels/{number}.txt').touch()
    rows = [dict(images=name, question='Go?', answer='No.', findings='labels') for name in images]
    records = read_records(write_rows(tmp_path / 'table.jsonl', rows), needs_files=False)
    with pytest.raises(UserError, match=r'line 31: .* would be of both'):
        ColumnFindings().check_table(records, sampling)


def test_a_probe_takes_a_tables_findings_with_the_frames():
    own = Sample('Go?', [frame(0)], fields={'findings': [CAR], 'speed': 3})
    donor = Sample('Why?', [frame(1)] * 2, fields={'findings': [[], [CAR]], 'speed': 9})
    assert Probe(donors={0: 1}).apply([own, donor])[0].fields == {**donor.fields, 'speed': 3}
    assert Probe(blanks_frames=True).apply([own])[0].fields == {'findings': [], 'speed': 3}


class Speed(Hint):
    reads, reads_columns, out_width, calls = ('fields',), ('speed',), 1, 0

    def extract(self, context):
        self.calls += 1
        assert all(row.keys() == {'speed'} for row in context.fields)
        return {'speed': torch.tensor([[[float(row['speed'])]] for row in context.fields])}

    def forward(self, features, context):
        return Tokens.dense(features['speed'])


def test_only_the_columns_that_a_hint_reads_count_for_the_cache_and_for_sharing():
    model = tiny_model(hints=dict(speed=dict(type=Speed)))
    rows = [dict(speed=3, weather='rain'), dict(speed=3, weather='sun'), dict(speed=4)]
    samples = [Sample('Go?', [frame(0)], fields=fields) for fields in rows]
    for sample, calls in zip(samples, [1, 1, 2], strict=True):
        assert model.compute_tokens([sample])[1]['speed'].values.item() == sample.fields['speed']
        assert model.hints['speed'].calls == calls
    assert model.embed_frames(samples).originals == [0, 0, 2]


@pytest.mark.parametrize(
    ('hint', 'message'),
    [
        (scene(), 'sources must name a source'),
        (dict(scene(), sources=dict(type='HFDetector')), 'sources must name a source'),
        (scene(a=dict(type='Nothing')), r'sources\.a\.type: unknown type.*MMDetDetector'),
        (scene(a=dict(type=TwoBoxes, names=dict(lorry='car'))), 'sources.a: it has no label lorry'),
        (scene(a=dict(type=TwoBoxes, labels='truck')), 'labels must be a list'),
        (scene(a=dict(type=TwoBoxes, min_score=90)), 'min_score must be from 0 to 1'),
        (scene(a=dict(type=TwoBoxes, classes=['truck'])), 'names for 1 classes, and found class 2'),
        (dict(scene(a=dict(type=TwoBoxes)), max_tokens=5), 'no room for a sentence'),
        (dict(scene(a=dict(type=TwoBoxes)), wording=3), 'wording must be 1 or 2'),
        (scene(a=dict(type='ColumnFindings')), 'the sample: this model needs "findings"'),
    ],
)
def test_a_bad_setting_is_named(hint, message):
    with pytest.raises(UserError, match=message):
        seen(tiny_model(hints=dict(scene=hint)), Sample('Go?', [frame(0)]))


def test_check_hint_takes_an_example_clip():
    class NeedsRearCamera(Hint):
        out_width = 1

        def forward(self, features, context):
            is_rear = torch.tensor([f.camera == 'rear' and f.time == 2 for f in context.frames])
            return Tokens(torch.ones(len(is_rear), 1, 1), is_rear[:, None])

    clip = [Frame(frame(0).pixels, 2, 'front'), Frame(frame(1).pixels, 2, 'rear')]
    with pytest.raises(HintError, match='its mask hides every token'):
        check_hint(dict(type=NeedsRearCamera))
    check_hint(dict(type=NeedsRearCamera), clip=clip)
    hint = scene(a=dict(type=TwoBoxes), b=dict(type='ColumnFindings'))
    check_hint(hint, dict(findings=[[CAR], []]), clip=clip)


def test_ask_the_inferencer_and_an_export_take_a_list_or_a_file(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(frame(0).pixels).save('a.png')
    (tmp_path / 'found').mkdir()
    (tmp_path / 'found/a.json').write_text(json.dumps([CAR]))
    cfg = load_config('smolvlm-256m_camvid')
    cfg.model = shrink({**cfg.model, 'hints': dict(scene=scene(own=dict(type='ColumnFindings')))})
    cfg.precision = 'fp32'
    export(cfg, 'out')

    ask = HoPInferencer('out')
    for findings in ([CAR], 'found/a.json', tmp_path / 'found'):
        (shown,) = ask.explain('a.png', 'Go?', 1, fields={'findings': findings}).frames
        assert shown.words == {'scene': ' Detected: car on the left edge; nearest car: very near.'}
        assert [finding.label for finding in shown.regions['scene']] == ['car']
    (result,) = ask('a.png', 'Go?', 8, fields={'findings': [CAR]})
    assert [result] != ask('a.png', 'Go?', 8, fields={'findings': []})
    command = ['a.png', '-q', 'Go?', '--model', 'out', '--max-new-tokens', 8, '--field']
    for value in (json.dumps([CAR]), 'found'):
        printed = output_of(capsys, 'ask', '--json', *command, f'findings={value}')
        assert json.loads(printed) == [{**result, 'checkpoint': 'out'}]
    assert 'no lost.json' in error_of(capsys, 'ask', *command, 'findings=lost.json')
    output_of(capsys, 'explain', *command, 'findings=found')
    assert (tmp_path / 'explain.png').is_file()


def test_detrs_findings_are_those_of_transformers_pipeline():
    folder = pretrained.downloaded(pretrained.DETR)
    picture = read_frame(pretrained.real_data('camvid') / 'train/0001TP_006690.jpg')
    size = dict(shortest_edge=240, longest_edge=320)
    source = dict(type='HFDetector', pretrained=str(folder), processor=dict(size=size))
    (found,), _ = seen(real_sources_in_a_tiny_model(detr=source), Sample('?', [picture]))
    processor = transformers.AutoImageProcessor.from_pretrained(folder, size=size)
    config = transformers.DetrConfig.from_pretrained(folder)
    config.use_pretrained_backbone = False
    detr = transformers.DetrForObjectDetection.from_pretrained(folder, config=config)
    detect = transformers.pipeline('object-detection', detr, image_processor=processor)
    expected = sorted(detect(Image.fromarray(picture.pixels)), key=lambda each: -each['score'])
    assert found and [f.label for f in found] == [each['label'] for each in expected]
    boxes = np.array([list(each['box'].values()) for each in expected]) / ([480, 360] * 2)
    assert np.allclose([f.box for f in found], boxes.clip(0, 1), atol=0.004)


@pytest.mark.parametrize('kind', ['HFDetector', 'HFSegmenter', 'GroundingDINODetector'])
def test_each_source_of_transformers_finds_the_same_alone_and_in_a_batch(kind):
    model = model_with(source=dict(type=kind))
    clip = [frame(0), frame(1, 64, 40)]
    found, texts = seen(model, Sample('?', clip))
    model.feature_cache = None
    assert all(found) and texts == [seen(model, Sample('?', [each]))[1][0] for each in clip]


def test_a_saved_segformer_gives_its_own_label_map_in_an_export_too(tmp_path):
    torch.manual_seed(0)
    sizes = dict(hidden_sizes=[8] * 4, depths=[1] * 4, num_attention_heads=[1] * 4)
    names = {0: 'road', 1: 'car', 2: 'tree'}
    config = transformers.SegformerConfig(**sizes, decoder_hidden_size=8, id2label=names)
    segformer = transformers.SegformerForSemanticSegmentation(config).eval()
    processor = transformers.SegformerImageProcessor(size=dict(height=64, width=64))
    for part in (segformer, processor):
        part.save_pretrained(tmp_path / 'segformer')
    output = segformer(**processor(frame(0).pixels, return_tensors='pt'))
    (expected,) = processor.post_process_semantic_segmentation(output, [MASK_SIZE])

    cfg = load_config('smolvlm-256m_camvid', {'precision': 'fp32'})
    source = dict(type='HFSegmenter', pretrained=str(tmp_path / 'segformer'))
    cfg.model = {**shrink(cfg.model), 'hints': dict(scene=scene(mine=source))}
    export(cfg, tmp_path / 'out')
    shutil.rmtree(tmp_path / 'segformer')
    (found,), _ = seen(HoPInferencer(tmp_path / 'out').model, Sample('?', [frame(0)]))
    assert sum(f.mask.mean() for f in found) > 0.98
    assert all({names[n] for n in expected.numpy()[f.mask]} == {f.label} for f in found)
    with pytest.raises(UserError, match='holds a bert model, which HFDetector cannot run'):
        real_sources_in_a_tiny_model(
            a=dict(type='HFDetector', pretrained=None, architecture=dict(model_type='bert'))
        )


@pytest.mark.parametrize('stage', [TEACHER, 'semantic_smolvlm-256m_camvid'])
def test_a_trained_head_finds_what_its_stage_predicts(stage, toy_data, tmp_path):
    options = {'work_dir': str(tmp_path / 'head'), 'precision': 'fp32', 'train_cfg.max_iters': 2}
    head = load_config(
        stage, {**options, 'val_cfg': None, 'val_dataloader': None, 'val_evaluator': None}
    )
    head.model = shrink(head.model)
    checkpoint = runs.train(head)
    segmenter = build(head.model)
    Checkpoint.open(checkpoint).load_into(segmenter)
    picture = frame(0, 160, 320)
    pixels = torch.tensor(picture.pixels).permute(2, 0, 1)[None].float()
    with torch.no_grad():
        expected = segmenter.encode_decode(pixels, [dict(img_shape=MASK_SIZE)])[0].argmax(0).numpy()

    source = dict(type='HeadSegmenter', pretrained=str(checkpoint), min_score=0)
    if stage == TEACHER:
        source['encoder'] = head.model.backbone.encoder
    cfg = load_config('smolvlm-256m_camvid', {'precision': 'fp32'})
    cfg.model = {**shrink(cfg.model), 'hints': dict(scene=scene(head=source))}
    export(cfg, tmp_path / 'out')
    shutil.rmtree(tmp_path / 'head')
    model = HoPInferencer(tmp_path / 'out').model
    inner = model.hints['scene'].sources['head']
    assert (inner.encoder is None) == (stage != TEACHER)
    (inner.encoder or model.encoder).load_state_dict(segmenter.backbone.encoder.state_dict())
    model.feature_cache.clear()
    (found,), _ = seen(model, Sample('?', [picture]))
    assert sum(f.mask.mean() for f in found) > 0.9
    assert all({inner.classes[n] for n in expected[f.mask]} == {f.label} for f in found)


def test_the_quarters_teacher_sees_only_its_frames_and_is_trained_first(toy_data):
    frames = build_dataset(load_config(f'{TEACHER}-25pct'), 'train')
    cfg = load_config(SCENE, {'train_dataloader.dataset.share': 0.25})
    questions = build_dataset(cfg, 'train')
    shown = {questions.get_data_info(n)['footage'].images[0] for n in range(len(questions))}
    assert (
        len(shown) == 1
        and {frames.get_data_info(n)['img_path'] for n in range(len(frames))} == shown
    )
    assert list(earlier_stages(cfg)) == [
        ('model.hints.scene.sources.segmenter.pretrained', TEACHER)
    ]


def test_mixed_tables_are_scored_together_and_each_alone(toy_data, tmp_path, capsys):
    tables = [toy_data / 'camvid' / f'{name}.jsonl' for name in ('qa_test', 'qa2_test')]
    cfg = load_config(SCENE, {'work_dir': str(tmp_path), 'model.max_new_tokens': 2})
    cfg.model, cfg.precision = shrink(cfg.model), 'fp32'
    cfg.test_cfg.out_file = str(out := tmp_path / 'answers.jsonl')
    scores = runs.test(cfg, pretrained=True)
    for table, size in zip(tables, (12, 6), strict=True):
        card = json.loads(output_of(capsys, 'score', out, '--references', table, '--json'))
        assert card['samples'] == size
        assert card['metrics']['accuracy']['value'] == scores[f'accuracy/table {table.stem}']
