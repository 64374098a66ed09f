"""How a clip reaches a `base`: as a video, with its cameras, and within the budget."""

import json
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from hopmm import HoPInferencer
from hopmm.apis.export import export
from hopmm.config.loading import load_config
from hopmm.errors import UserError
from hopmm.media import Footage, VideoSampling
from hopmm.models import Hint
from hopmm.models.llms import FRAME
from hopmm.models.tiny import shrink
from hopmm.structures import Sample, Tokens
from tests.bases import MAIN, UNKNOWN, VIDEO
from tests.helpers import (
    build,
    error_of,
    frame,
    mixed_batch,
    needs_base,
    output_of,
    read_rows,
    wake_fusion,
)
from tests.layouts import write_video
from tests.models.test_bases import CLOSE, FUSED, QUESTION_HINT, Brightness, on
from tests.peer import Peer

pytestmark = needs_base
every_video_family = pytest.mark.parametrize('kind', VIDEO)


def video(count=4, start=0.0, camera=None, size=(72, 128), question='Go?'):
    """Frames from the middles of 1.5-second parts."""
    frames = [
        replace(frame(n, *size), time=start + 0.75 + 1.5 * n, camera=camera) for n in range(count)
    ]
    return Sample(question, frames, ['No.'])


def video_peer(folder, count):
    """transformers, told that `video` was sampled from a file with four frames a second."""
    metadata = dict(fps=4, total_num_frames=6 * count, duration=1.5 * count)
    metadata['frames_indices'] = [3 + 6 * n for n in range(count)]
    return Peer(folder, do_sample_frames=False, video_metadata=[metadata])


def prompt_of(model, sample):
    (prompt,) = model.llm.full_prompts([sample], model.embed_frames([sample]), with_answer=True)
    return prompt


def text_of(model, sample):
    return model.llm.decode_prompt(prompt_of(model, sample).ids).replace('<frame>', '#')


def visual_tokens(model, sample):
    return model.measure(sample, False, {}).ids.count(FRAME)


@every_video_family
def test_a_video_gives_transformers_logits_in_any_batch(base_folder, kind):
    folder = base_folder(kind)
    model, others = on(folder), mixed_batch()
    # The last starts late in its file, and reads as if it were cut out.
    videos = [video(4), video(4, question='Is it red?'), video(3, size=(32, 48)), video(6, 90.0)]
    expected = [
        video_peer(folder, len(each.frames)).logits(
            each, model.llm.encode(each, True).answer, [each.frames, each.question]
        )
        for each in videos
    ]
    batch = [*videos[:2], *others, *videos[2:]]
    wanted = torch.cat([*expected[:2], model(others), *expected[2:]])
    assert_close(model(batch), wanted, **CLOSE)
    assert_close(on(folder, **FUSED)(batch), wanted, **CLOSE)
    first, _ = model.llm.prefill(videos, model.embed_frames(videos), 1)
    assert_close(first, torch.stack([each[0] for each in expected]), **CLOSE)
    assert all(model.measure(each, True, {}) == prompt_of(model, each) for each in videos)


@every_video_family
def test_a_videos_camera_goes_before_it_and_its_words_after(base_folder, kind):
    model = on(base_folder(kind), hints=dict(light=dict(type=Brightness)))
    sample = video(4, camera='rear')
    said = sample.frames[1::2] if kind.startswith('qwen') else sample.frames
    words = ''.join(f'At {f.time:.1f} s: Brightness {f.pixels.mean():.0f}.\n' for f in said)
    text = text_of(model, sample)
    assert text.rindex('#') < text.index(words)
    if kind == 'llava_onevision':  # its template has no place before the video
        assert 'Shown: rear.\nGo?' in text
    else:
        content = ['rear:', sample.frames, f'{words}Go?']
        answer = prompt_of(model, sample).answer
        expected = video_peer(base_folder(kind), 4).logits(sample, answer, content)
        assert_close(model([sample]), expected, **CLOSE)


@pytest.mark.parametrize('fusion', ['JointCrossAttention', 'Concatenation'])
@pytest.mark.parametrize('kind', ['qwen2_5_vl', 'qwen3_vl', 'llava_onevision'])
def test_fused_hints_count_in_a_video_whatever_its_batch(base_folder, kind, fusion):
    samples = [video(3), *mixed_batch(), video(4, size=(64, 64))]
    model = wake_fusion(on(base_folder(kind), hints=QUESTION_HINT, fusion=dict(type=fusion)))
    assert not torch.allclose(model(samples[:1]), on(base_folder(kind))(samples[:1]), atol=1e-3)
    assert_close(model(samples), torch.cat([model([each]) for each in samples]), **CLOSE)
    assert model.measure(samples[0], True, {}) == prompt_of(model, samples[0])
    model.train()(samples[:1], mode='loss')['loss'].backward()
    assert all(w.grad.isfinite().all() for w in model.parameters() if w.requires_grad)


class MeanColour(Hint):
    out_width = 3

    def forward(self, features, context):
        return Tokens.dense(context.images().mean(dim=(2, 3))[:, None])


def test_a_hint_may_stack_its_images_though_the_clips_get_other_sizes(base_folder):
    hints = dict(colour=dict(type=MeanColour))
    model = wake_fusion(on(base_folder('qwen3_vl'), **FUSED | dict(hints=hints)))
    samples = [video(2), video(8), Sample('Go?', [frame(0, 72, 128)], ['No.'])]
    assert len(set(model.compute_tokens(samples)[0].grids)) == 3
    assert_close(model(samples), torch.cat([model([each]) for each in samples]), **CLOSE)


def test_a_pair_of_frames_is_cached_as_one(base_folder):
    model, frames = on(base_folder('qwen2_5_vl')), video(6).frames
    windows = [frames[:4], frames[2:], [frames[0], frames[3]], frames[3:4]]
    samples = [Sample('Go?', own, ['No.']) for own in windows]
    expected = [on(base_folder('qwen2_5_vl'))([each]) for each in samples]
    for sample, logits, new in zip(samples, expected, [2, 1, 1, 1], strict=True):
        batch = model.preparer()([sample], with_answers=True)
        with patch.object(model.encoder, '_encode', wraps=model.encoder._encode) as encode:
            assert_close(model(batch), logits)
        assert encode.call_count == len(batch.pictures.made) == new


def test_findings_of_a_pair_are_its_later_frames(base_folder):
    sources = dict(own=dict(type='ColumnFindings'))
    scene = dict(type='SceneWords', sources=sources, max_tokens=400)
    model = on(base_folder('qwen3_vl'), hints=dict(scene=scene))
    labels = ['bus', 'car', 'dog', 'truck', 'tram']
    findings = [[dict(label=label, box=[0.4, 0.4, 0.6, 0.8])] for label in labels]
    sample = replace(video(5), fields=dict(findings=findings))
    lone = Sample('Go?', [frame(0)], ['No.'], fields=dict(findings=findings[0]))
    _, hints = model.compute_tokens([lone, sample])
    found = [[label for label in labels if label in text] for text in hints['scene'].details]
    assert found == [['bus'], ['car'], ['truck'], ['tram']]
    assert 'At 6.8 s: Detected: tram' in text_of(model, sample)


@pytest.mark.parametrize('kind', ['idefics3', 'gemma3', 'mistral3'])
def test_without_a_video_input_frames_are_untiled_and_have_their_times(base_folder, kind):
    model, sample = on(base_folder(kind)), video(2, start=60, camera='front')
    content = ['front, 0.8 s:', sample.frames[0], 'front, 2.2 s:', sample.frames[1], 'Go?']
    peer = Peer(base_folder(kind), **dict(do_image_splitting=False) if kind == 'idefics3' else {})
    expected = peer.logits(sample, prompt_of(model, sample).answer, content)
    assert_close(model([sample]), expected, **CLOSE)


def test_what_is_no_video_stays_images(base_folder):
    folder, (first, second) = base_folder('smolvlm'), video(2).frames
    model = on(folder)
    assert 'series of two frames' in text_of(model, video(2))
    for frames, fields, text in [
        ([replace(first, camera='a'), replace(second, camera='b')], {}, 'b, 2.2 s:'),
        ([second, first], {}, '0.8 s:'),
        ([first, replace(frame(1, 64, 64), time=3)], {}, '3.0 s:'),
        ([first, second], {'frame_labels': ['Then:', 'Now:']}, 'Now: 2.2 s:'),
    ]:
        own = text_of(model, Sample('Go?', frames, ['No.'], fields=fields))
        assert text in own and 'series' not in own and '<row_1' not in own
    assert '2:<fake' in text_of(on(folder, frame_label='{number}:'), video(2))
    untimed = Sample('Go?', [replace(each, time=None) for each in (first, second)], ['No.'])
    assert_close(on(folder, video_input=False)([video(2)]), model([untimed]))


def test_lingoqas_frames_are_a_video_at_one_a_second(base_folder):
    model, frames = on(base_folder('smolvlm')), [frame(n) for n in range(5)]
    images = Sample('Go?', frames, ['No.'])
    lingoqa = replace(images, fields={'benchmark': 'lingoqa'})
    timed = replace(images, frames=[replace(each, time=n) for n, each in enumerate(frames)])
    assert 'Frame from 00:04' in text_of(model, lingoqa)
    assert_close(model([images, lingoqa]), torch.cat([model([images]), model([timed])]), **CLOSE)


def test_another_bases_tower_fits_a_frame_in_its_own_way(base_folder):
    qwen, other = (on(base_folder(kind)).encoder.view for kind in ('qwen2_5_vl', 'idefics3'))
    pair = qwen.rows_of(video(2))[1]
    assert other.grid(pair) == other.grid(video(2).frames[1]) != qwen.grid(pair)


def test_saved_answers_know_whether_the_frames_had_their_times(base_folder):
    models = on(base_folder('idefics3')), on(base_folder('idefics3'), frame_label='')
    assert text_of(models[0], video(2)) != text_of(models[1], video(2))
    assert models[0].clip_settings(has_cameras=False) != models[1].clip_settings(has_cameras=False)


@pytest.mark.parametrize('config', ['custom', 'llava-1.5-7b_lingoqa'])
def test_the_llm_is_told_the_cameras(config):
    cfg = shrink(load_config(config).model)
    one, other = (
        Sample('CAM_BACK?', [replace(frame(n), camera=name) for n, name in enumerate(names)], ['A'])
        for names in (['CAM_FRONT', 'CAM_BACK'], ['CAM_BACK', 'CAM_FRONT'])
    )
    model, unlabelled = build(cfg), build(dict(cfg, frame_label=''))
    assert 'CAM_FRONT:' in text_of(model, one)
    assert not torch.equal(model([one]), model([other]))
    assert torch.equal(unlabelled([one]), unlabelled([other]))


@pytest.mark.parametrize('kind', [*MAIN, 'smolvlm', *UNKNOWN])
def test_no_clip_exceeds_the_budget_and_one_within_it_is_unchanged(base_folder, kind):
    model = on(base_folder(kind))
    clips = model.llm.base.clips

    @settings(max_examples=12, deadline=None, derandomize=True)
    @given(st.integers(1, 5), st.sampled_from([(90, 160), (200, 120)]), st.booleans(), st.data())
    def check(count, size, is_timed, data):
        sample = video(count, size=size)
        if not is_timed:
            sample = replace(sample, frames=[replace(each, time=None) for each in sample.frames])
        clips.max_visual_tokens = 0
        whole = visual_tokens(model, sample)
        clips.max_visual_tokens = budget = data.draw(st.integers(whole // 2, whole + 20))
        try:
            assert visual_tokens(model, sample) <= budget
        except UserError as error:
            assert f'max_visual_tokens is {budget}' in str(error)
            assert budget < whole or clips.is_video(sample)
        else:
            assert prompt_of(model, sample) == model.measure(sample, True, {})
            assert budget < whole + 8 or visual_tokens(model, sample) == whole

    check()


@pytest.mark.parametrize('kind', ['qwen3_5', 'idefics3', 'internvl', 'llava_onevision', 'glm4v'])
def test_a_large_image_is_fitted_to_the_budget(base_folder, kind):
    sample = Sample('Go?', [frame(0, 200, 200)], ['No.'])
    whole = visual_tokens(on(base_folder(kind)), sample)
    assert 0 < visual_tokens(on(base_folder(kind), max_visual_tokens=whole - 1), sample) < whole


def test_4k_footage_takes_the_default_budget():
    model = build(shrink(load_config('custom').model))
    for count in (1, 4, 9):
        blank = frame(0, 2160, 3840)
        sample = Sample('Go?', [replace(blank, time=n) for n in range(count)])
        assert 3700 < visual_tokens(model, sample) <= 4096


def test_a_base_samples_at_its_own_rate_and_within_the_budget(base_folder):
    assert on(base_folder('smolvlm')).video == VideoSampling(None, 1, 16, min_frames=2)
    assert on(base_folder('smolvlm'), max_visual_tokens=41).video.max_frames == 10
    assert on(base_folder('internvl')).video == VideoSampling()
    assert on(base_folder('smolvlm'), video_input=False).video == VideoSampling()
    with pytest.raises(UserError, match=r'3 frame\(s\) take at least 12 visual tokens'):
        on(base_folder('smolvlm'), max_visual_tokens=11)([video(3)])
    with pytest.raises(UserError, match='must be a whole number'):
        on(base_folder('smolvlm'), max_visual_tokens=-1)
    with pytest.raises(UserError, match=r'go with a model\.base'):
        build(shrink(load_config('llava-1.5-7b_lingoqa', {'model.max_visual_tokens': 99}).model))


@pytest.mark.parametrize(
    ('flags', 'count'), [([], 6), (['--frames', '3'], 3), (['--fps', '2'], 12)]
)
def test_flags_choose_the_frames(base_folder, tmp_path, capsys, flags, count):
    path = write_video(tmp_path / 'drive.mp4', frames=60)
    command = ['explain', path, '-q', 'Go?', '--model', base_folder('smolvlm'), *flags]
    with patch('hopmm.visualization.pictures.save_figure'):
        assert len(output_of(capsys, *command, '--max-new-tokens', '1').split()) == count


def test_both_frames_of_a_pair_are_explained_by_its_maps(base_folder, tmp_path):
    path = write_video(tmp_path / 'drive.mp4', frames=60)
    inferencer = HoPInferencer(base_folder('qwen3_vl'), video=dict(num_frames=3))
    seen = inferencer.explain(path, 'Go?', max_new_tokens=2)
    first, second, third = seen.frames
    assert first.frame.time < second.frame.time and (first.encoder == second.encoder).all()
    assert not (second.encoder == third.encoder).all()
    assert seen.frame_shares()[0] == seen.frame_shares()[1] > 0


@pytest.mark.parametrize('kind', [*VIDEO[1:], 'idefics3'])
def test_a_plain_export_reads_a_clip_as_it_was_trained_to(base_folder, kind, tmp_path):
    cfg = load_config('custom', {'model.base': base_folder(kind), 'precision': 'fp32'})
    budget = 66 if kind == 'llava_onevision' else 17
    cfg.model.update(max_visual_tokens=budget, llm=dict(lora=None))
    export(cfg, tmp_path / 'plain', format='transformers')
    clip = Footage.of([str(write_video(tmp_path / 'a.mp4', frames=60))], 2, 6, cameras=['rear'])
    inferencer, peer = HoPInferencer(cfg), Peer(tmp_path / 'plain')
    messages = inferencer.messages(clip, 'Go?')
    options = dict(add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors='pt')
    inputs = peer.processor.apply_chat_template(
        messages, processor_kwargs=messages.processor_kwargs, **options
    )
    (result,) = inferencer(clip, 'Go?', max_new_tokens=1)
    expected = peer.model(**inputs).logits[0, -1].log_softmax(-1).max().item()
    assert result['log_prob'] == pytest.approx(expected, abs=1e-3)

    again = on(str(tmp_path / 'plain'))
    assert (again.video, again.clip_settings(True)) == (
        VideoSampling(4),
        inferencer.model.clip_settings(True),
    )
    assert_close(again([video(2)]), inferencer.model([video(2)]), **CLOSE)  # at another length
    if kind != 'llava_onevision':  # no setting of its processor limits an image
        lone = peer.inputs(Sample('Go?', [frame(0, 180, 320)])).input_ids
        assert (lone == peer.model.config.image_token_id).sum() <= budget


def test_label_answers_each_window_as_ask_does(base_folder, tmp_path, capsys):
    path, out = write_video(tmp_path / 'drive.mp4', frames=60), tmp_path / 'labels.jsonl'
    asking = ['-q', 'Go?', '--choices', 'Yes.', 'No.', '--model', base_folder('qwen2_5_vl')]
    asking += ['--frames', '4', '--max-visual-tokens', '12']
    with patch('torch.cpu._is_avx512_bf16_supported', lambda: False):
        output_of(capsys, 'label', path, *asking, '--out', out, '--stride', '2', '--workers', '1')
        rows = read_rows(out)
        assert len(rows) == 2
        for row in rows:
            window = ['--start', row['start'], '--end', row['end'], '--json']
            (result,) = json.loads(output_of(capsys, 'ask', path, *asking, *window))
            assert row['p_Yes.'] == pytest.approx(
                result['probabilities']['Yes.'], rel=1e-3, abs=1e-4
            )
        assert 'other --frames' in error_of(
            capsys, 'label', path, *asking, '--frames', '2', '--out', out
        )
