from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure
from PIL import Image
from torch.testing import assert_close

from hopmm.analysis.explanation import VISUAL, explain
from hopmm.models.checkpoints.folder import save_checkpoint
from hopmm.models.llms import FRAME
from hopmm.models.tiny import shrink
from hopmm.structures import Finding, Frame, Sample, View
from hopmm.visualization.overlays import draw_regions, label_colours, on_frame, principal_colours
from hopmm.visualization.panels import draw_explanation
from projects.example_hint import ColourHint
from projects.motion_hint import MotionHint
from tests import pretrained
from tests.apis.test_export import QWEN3_VL_PARTS
from tests.helpers import (
    FUSIONS,
    PAPER_PARTS,
    SMALL_PARTS,
    build,
    error_of,
    frame,
    needs_qwen3_vl,
    output_of,
    tiny_model,
)

SAMPLE = Sample(r'Is $\frac{$ <b>safe</b>?', [frame(0), frame(1, 64, 40)])


def titles(explanation, number=0):
    figure = draw_explanation(explanation, number)
    figure.draw_without_rendering()
    return [axes.get_title() for axes in figure.axes]


@given(
    st.sampled_from(['pad', 'stretch']), st.integers(60, 200), st.integers(60, 200), st.randoms()
)
def test_an_overlay_lines_up_with_the_frame_whatever_the_padding(mode, height, width, rng):
    y, x = rng.randrange(20, height - 20), rng.randrange(20, width - 20)
    pixels = np.zeros((height, width, 3), np.uint8)
    pixels[y - 8 : y + 8, x - 8 : x + 8, 2] = 255
    view, picture = View(mode, 64, 1), Frame(pixels)
    seen = np.asarray(view.render(picture), float)
    blueness = (seen[..., 2] - seen[..., 0]).clip(0)
    overlay = on_frame(blueness, np.array(view.content(picture)) / 64, (width, height), smooth=True)
    centre = (np.indices(overlay.shape) * overlay).sum(axis=(1, 2)) / overlay.sum()
    assert centre == pytest.approx([y - 0.5, x - 0.5], abs=0.5)


def test_principal_colours_leave_the_padding_out():
    rng = np.random.default_rng(0)
    tokens = rng.normal(size=(8, 8, 16))
    tokens[:, 4:, 0] += 20
    tokens[:2] = tokens[6:] = 1000 * rng.normal(size=(2, 8, 16))
    tokens[1, 0] = np.nan
    assert principal_colours(tokens, (0, 0, 1, 1))[1, 0].tolist() == [0.5] * 3
    red = principal_colours(tokens, (0, 0.25, 1, 0.75))[2:6, :, 0]
    assert abs(red[:, 4:].mean() - red[:, :4].mean()) > 0.6


@torch.no_grad()
def test_the_llms_attention_is_transformers_own():
    architecture = shrink(PAPER_PARTS)['llm']['architecture'] | {'num_key_value_heads': 1}
    cfg = shrink(PAPER_PARTS)
    cfg['llm']['architecture'] = architecture
    model = build(cfg)
    seen = explain(model, SAMPLE, max_new_tokens=3)
    cfg['llm']['attention'] = 'eager'
    peer = build(cfg)
    inputs = peer([SAMPLE], mode='embed')
    del inputs['position_ids']
    options = dict(max_new_tokens=3, output_attentions=True, return_dict_in_generate=True)
    steps = peer.llm.lm.model.generate(**inputs, **options).attentions
    ids = torch.tensor(peer.llm.encode(SAMPLE, False).with_frames([64, 64]).ids)
    rows = [layer[0, :, -1, : len(ids)] for step in steps for layer in step]
    expected = torch.stack(rows).mean((0, 1))[ids == FRAME].view(2, 8, 8)
    assert_close(torch.tensor(np.array([f.llm['with hints'] for f in seen.frames])), expected)
    assert "LLM's attention" in titles(explain(peer, SAMPLE, 1))


@torch.no_grad()
def test_the_fusions_shares_are_multihead_attentions_weights():
    model, sample = tiny_model(), Sample('Go?', [frame(0)])
    layer, (visual, hints) = model.fusion.layers['joint'], model.compute_tokens([sample])
    sources = {VISUAL: visual.values}
    sources |= {name: model.fusion.projections[name](h.values) for name, h in hints.items()}
    peer, maps = torch.nn.MultiheadAttention(64, 16, batch_first=True), ('query', 'key', 'value')
    peer.in_proj_weight.copy_(torch.cat([getattr(layer, name).weight for name in maps]))
    peer.in_proj_bias.copy_(torch.cat([getattr(layer, name).bias for name in maps]))
    keys = torch.cat(list(sources.values()), dim=1)
    weights = peer(visual.values, keys, keys)[1][0].split([s.shape[1] for s in sources.values()], 1)
    seen = explain(model, sample, 4)
    shares = {name: torch.tensor(each) for name, each in seen.frames[0].fusion['joint'].items()}
    assert_close(shares, {n: w.sum(1).view(8, 8) for n, w in zip(sources, weights, strict=True)})
    for name, without in (('with hints', ()), ('without hints', list(hints))):
        assert seen.answers[name] == model([sample], 'predict', 4, without)[0].answer


@pytest.mark.parametrize('fusion', FUSIONS)
def test_a_plugins_hints_appear_under_any_fusion(fusion):
    hints = dict(colour=dict(type=ColourHint), motion=dict(type=MotionHint))
    seen = explain(tiny_model(hints=hints, fusion=dict(type=fusion)), SAMPLE, 2)
    shown = titles(seen, 1)
    assert 'motion: principal components' in shown and any('colour' in title for title in shown)
    assert ("Shares of the fusion's attention" in shown) == (fusion != 'Concatenation')


@pytest.mark.parametrize(
    'semantic',
    [
        dict(type='DETRSemantic'),
        dict(type='Mask2FormerSemantic'),
        dict(type='GroundingDINOSemantic'),
        dict(type='HeadSemantic', pretrained='work_dirs/semantic_smolvlm-256m_camvid'),
    ],
    ids=lambda cfg: cfg['type'],
)
def test_each_semantic_source_gives_a_region_for_each_token(semantic):
    seen = explain(tiny_model(PAPER_PARTS, hints={'s': semantic | {'top_k': 5}}), SAMPLE, 1)
    has_masks = semantic['type'].startswith(('Mask', 'Head'))
    assert [r.box is None for r in seen.frames[1].regions['s']] == [has_masks] * 5
    assert 's: 5 queries' in titles(seen)


def test_the_frames_shares_sum_to_one_and_are_drawn_on_one_scale():
    seen = explain(tiny_model(), SAMPLE, 2)
    first, second = (frame.llm['with hints'].sum() for frame in seen.frames)
    assert seen.frame_shares() == pytest.approx(np.array([first, second]) / (first + second))
    shown = ' '.join(titles(seen, 1)).replace('\n', ' ')
    assert f"with hints: {second / (first + second):.0%} of the 2 frames' total" in shown
    heats = [draw_explanation(seen, n).axes[last].images[1] for n in (0, 1) for last in (-1, -2)]
    assert len({heat.get_clim() for heat in heats}) == 1


@torch.no_grad()
def test_choices_are_explained_by_the_first_decoding_step():
    model = tiny_model(hints=dict(affinity=dict(type='DINOv2Affinity')))
    sample = replace(SAMPLE, choices=('Yes.', 'No.'))
    listed = replace(SAMPLE, question=f'Possible answers:\n- Yes.\n- No.\n{SAMPLE.question}')
    seen, (expected,) = explain(model, sample, 8), model([sample], 'predict')
    assert (seen.answer, seen.probabilities) == (expected.answer, expected.probabilities)
    assert_close(seen.frames[1].llm, explain(model, listed, 1).frames[1].llm)


def test_regions_are_named_in_a_legend_below_the_frame():
    found = [('car', 0.9), ('person', 0.8), ('car', 0.5), ('kite', 0.1)]
    regions = [Finding(label, score, box=(0.1, 0.1, 0.5, 0.5)) for label, score in found]
    axes = Figure().add_subplot()
    draw_regions(Image.new('RGB', (64, 48)), regions, label_colours(regions), axes)
    axes.figure.draw_without_rendering()
    legend = axes.get_legend()
    names = [text.get_text() for text in legend.get_texts()]
    assert names == ['car (2) 0.90', 'person 0.80', '1 under 0.3'] and len(axes.patches) == 4
    assert legend.get_window_extent().y1 <= axes.get_window_extent().y0 and not axes.texts


@needs_qwen3_vl
def test_a_native_view_gives_each_frame_its_own_grid():
    seen = explain(tiny_model(QWEN3_VL_PARTS), SAMPLE, 2)
    assert [f.llm['with hints'].shape for f in seen.frames] == [(2, 2), (2, 1)]
    assert len(titles(seen, 1)) == 8


@pytest.mark.slow
def test_real_detrs_boxes_are_those_of_its_own_processor():
    from transformers import DetrForObjectDetection, DetrImageProcessor

    folder = pretrained.downloaded(pretrained.DETR)
    image = Image.open(pretrained.real_data('camvid') / 'test/0001TP_008550.jpg')
    cfg = shrink(PAPER_PARTS)
    cfg['hints'] = {'s': dict(type='DETRSemantic', pretrained=folder, top_k=3)}
    regions = explain(build(cfg), Sample('Go?', [Frame(np.asarray(image))]), 1).frames[0].regions
    processor, peer = (
        x.from_pretrained(folder) for x in (DetrImageProcessor, DetrForObjectDetection)
    )
    output = peer(**processor(image, return_tensors='pt'))
    (found,) = processor.post_process_object_detection(output, threshold=0.5)
    best = found['scores'].argmax()
    assert regions['s'][0].label == peer.config.id2label[int(found['labels'][best])]
    assert regions['s'][0].box == pytest.approx(found['boxes'][best].tolist(), abs=0.01)


def test_the_command_writes_a_picture_for_each_frame(tmp_path, capsys):
    cfg = shrink(SMALL_PARTS | {'hints': None, 'fusion': None})
    save_checkpoint(tmp_path / 'run', build(cfg), {'config': {'model': cfg}})
    Image.fromarray(frame(0).pixels).save(file := tmp_path / 'a_2.png')
    command = [
        'explain',
        file,
        file,
        '-q',
        'Go?',
        '--model',
        tmp_path / 'run',
        '--max-new-tokens',
        2,
    ]
    paths = output_of(capsys, *command, '--out', tmp_path / 'new/b.png').split()
    assert paths == [str(tmp_path / f'new/b_{n}.png') for n in (1, 2)]
    assert Image.open(paths[1]).width > 1000
    assert 'one of the inputs' in error_of(capsys, *command, '--out', tmp_path / 'a.png')
    assert 'end the name in .png' in error_of(capsys, *command, '--out', tmp_path / 'a.txt')
