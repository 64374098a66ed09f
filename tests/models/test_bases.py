"""A `base` of each family against transformers' own processor, chat template and model."""

import json
import shutil
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from hopmm.apis.export.native import save_base as save_parts
from hopmm.config.loading import load_config
from hopmm.config.plugins import plugins_of
from hopmm.errors import HopmmWarning, UserError
from hopmm.models import Family, WordHint
from hopmm.models.llms import FRAME
from hopmm.models.tiny import shrink
from hopmm.models.vlm.tower import Tower
from hopmm.models.vlm.twins import shrink_architecture
from hopmm.registry import FAMILIES
from hopmm.structures import Frame, Sample
from tests.bases import KNOWN, MAIN, UNKNOWN, save_base
from tests.helpers import HAS_QWEN3_VL, build, frame, mixed_batch, needs_base, wake_fusion
from tests.peer import Peer
from tests.pretrained import SMOLVLM, downloaded

QUESTION_HINT = dict(question=dict(type='LLMQuestion'))
FUSED = dict(hints=QUESTION_HINT, fusion=dict(type='JointCrossAttention', num_heads=2))
CLOSE = dict(atol=2e-4, rtol=1e-4)
every_family = pytest.mark.parametrize('kind', [*KNOWN, *UNKNOWN])


def on(folder, **options):
    return build(dict(type='HoP', base=folder, max_new_tokens=5, **options))


def with_a_shared_clip():
    clip = [frame(5), frame(6, 96, 40)]
    questions = ['Go?', 'Is the cyclist on the left going to cross?', 'Is it red?']
    return [*mixed_batch(), *(Sample(question, clip, ['No.']) for question in questions)]


def expected_logits(model, peer, samples):
    return torch.cat([peer.logits(s, model.llm.encode(s, True).answer) for s in samples])


class Brightness(WordHint):
    def __init__(self, text_width):
        super().__init__()
        self.out_width = text_width

    def describe(self, features, context):
        return [f' Brightness {each.pixels.mean():.0f}.' for each in context.frames]


@needs_base
@every_family
def test_without_hints_or_with_a_new_fusion_it_is_transformers_model(base_folder, kind):
    model, peer, samples = on(base_folder(kind)), Peer(base_folder(kind)), with_a_shared_clip()
    for sample in samples:
        ids = model.measure(sample, False, {}).ids
        image_id = peer.model.config.image_token_id
        assert [image_id if i == FRAME else i for i in ids] == peer.inputs(sample).input_ids[
            0
        ].tolist()
    expected = expected_logits(model, peer, samples)
    assert_close(model(samples), expected, **CLOSE)
    assert_close(on(base_folder(kind), **FUSED)(samples), expected, **CLOSE)

    answers = model(samples, mode='predict')
    peers = [peer.answer(sample, 5, model.llm.prompts.stop_ids) for sample in samples]
    assert answers == peers
    # A random model's texts are much alike, and their probabilities are not.
    assert [a.log_prob for a in answers] == pytest.approx([p.log_prob for p in peers], abs=2e-4)


@needs_base
@pytest.mark.parametrize(
    ('kind', 'packs', 'prefills_once'),
    [
        ('qwen2_5_vl', True, True),
        ('qwen3_vl_moe', True, True),
        ('internvl', True, True),
        ('llava_onevision', True, True),
        ('idefics3', True, True),
        ('qwen3_5', False, True),
        ('gemma3', False, True),
        ('mistral3', False, False),
    ],
)
def test_a_clip_is_encoded_once_and_prefilled_once_where_that_is_exact(
    base_folder, kind, packs, prefills_once
):
    model, samples, seen = on(base_folder(kind)), with_a_shared_clip()[-3:], []
    image_id, clip_tokens = (
        model.llm.base.config.image_token_id,
        model.measure(samples[0], False, {}).ids.count(FRAME),
    )
    model.llm.lm.register_forward_pre_hook(
        lambda _, __, inputs: seen.append(int(inputs['input_ids'].eq(image_id).sum())),
        with_kwargs=True,
    )
    with patch.object(model.encoder, '_encode', wraps=model.encoder._encode) as encode:
        model(samples, mode='predict', max_new_tokens=1)
        assert sum(seen) == clip_tokens * (1 if prefills_once else 3)
        model(samples, mode='loss')
        assert seen[-1] == clip_tokens * (1 if packs else 3)
    assert encode.call_count == 2


@needs_base
@every_family
def test_words_and_labels_are_what_a_chat_message_would_hold(base_folder, kind):
    hints = dict(light=dict(type=Brightness))
    label = '{camera}, {time:.1f} s:'
    model = on(base_folder(kind), hints=hints, frame_label=label, video_input=False)
    front, back = (
        replace(frame(0), camera='front', time=2),
        replace(frame(1), camera='back', time=2.54),
    )
    sample = Sample('Go?', [front, back], ['No.'], [('Stop?', 'Yes.')])
    first, second = (f'Brightness {each.pixels.mean():.0f}.\n' for each in sample.frames)
    content = ['front, 2.0 s:', front, f'{first}back, 2.5 s:', back, f'{second}Stop?']
    visual = model.embed_frames([sample])
    (prompt,) = model.llm.full_prompts([sample], visual, with_answer=True)
    if kind == 'llava_onevision':  # its template would put all the texts behind the images
        text = model.llm.decode_prompt(prompt.ids).replace('<frame>' * 17, '#')
        assert f'front, 2.0 s:#{first}back, 2.5 s:#{second}\nStop?' in text
    else:
        expected = Peer(base_folder(kind)).logits(sample, prompt.answer, content)
        assert_close(model([sample]), expected, **CLOSE)
    masked = model.embed_frames([sample], without_hints=['light'])
    assert model.llm.full_prompts([sample], masked, True) == [model.measure(sample, True, {})]


@needs_base
@pytest.mark.parametrize('fusion', ['JointCrossAttention', 'Concatenation'])
@pytest.mark.parametrize('kind', [*MAIN, 'gemma4'])
def test_fused_hints_count_and_every_part_gets_a_gradient(base_folder, kind, fusion):
    plain, samples = on(base_folder(kind)), mixed_batch()
    options = dict(hints=QUESTION_HINT, fusion=dict(type=fusion), encoder=dict(freeze=False))
    model = wake_fusion(on(base_folder(kind), **options))
    with torch.no_grad():
        logits = model(samples)
        assert not torch.allclose(logits, plain(samples), atol=1e-3)
        assert_close(logits, torch.cat([model([each]) for each in samples]), **CLOSE)
        (prompt,) = model.llm.full_prompts(samples[2:3], model.embed_frames(samples[2:3]), True)
        assert model.measure(samples[2], True, {}) == prompt
    for batch in (samples[1:2], samples[:1]):  # without frames, DDP still waits for each gradient
        model.zero_grad()
        model.train()(batch, mode='loss')['loss'].backward()
        assert all(w.grad.isfinite().all() for w in model.parameters() if w.requires_grad)
    for part in (model.encoder, model.fusion, model.adapter, model.llm):
        assert any(w.grad.any() for w in part.parameters() if w.requires_grad)


@needs_base
@pytest.mark.parametrize('kind', [*MAIN, 'mistral3'])
def test_a_tower_that_trains_gets_transformers_gradients(base_folder, kind):
    model = on(base_folder(kind), encoder=dict(freeze=False, recompute=True))
    peer, sample = Peer(base_folder(kind)), mixed_batch()[2]
    model(([sample]), mode='loss')['loss'].backward()
    answer = model.llm.encode(sample, True).answer
    logits = Peer.logits.__wrapped__(peer, sample, answer)
    torch.nn.functional.cross_entropy(logits, torch.tensor(answer)).backward()
    parts = [model.encoder.tower, *filter(None, [model.adapter.projector])]
    trained = {n: w for part in parts for n, w in part.model.named_parameters() if w.requires_grad}
    assert any('patch_embed' in name or 'patch_conv' in name for name in trained)
    for name, weight in trained.items():
        assert_close(weight.grad, peer.model.get_parameter(name).grad, atol=1e-4, rtol=1e-3)


@needs_base
@pytest.mark.parametrize('kind', MAIN)
def test_the_grid_has_each_patch_where_it_lies_on_the_frame(base_folder, kind):
    """Without the blocks, a patch's token depends on its own pixels alone."""
    model = on(base_folder(kind))
    for block in Tower.of(model.encoder.tower.model).blocks:
        block.forward = lambda hidden_states, *_, **__: hidden_states
    grey = np.full((128, 192, 3), 100, np.uint8)
    rows, columns = model.encoder.view.grid(Frame(grey))
    for row, column in [(0, columns - 1), (rows - 2, 1), (1, columns // 2)]:
        painted, (height, width) = grey.copy(), (128 // rows, 192 // columns)
        painted[row * height :, column * width :][:height, :width] = 255
        visual, _ = model.compute_tokens(
            [Sample('?', [Frame(grey), Frame(painted)][n : n + 1]) for n in (0, 1)]
        )
        change = (visual.maps()[0] - visual.maps()[1]).norm(dim=0)
        assert divmod(int(change.argmax()), columns) == (row, column)


@needs_base
@pytest.mark.parametrize(
    ('kind', 'options'),
    [
        ('qwen3_5', dict(size=dict(shortest_edge=1024, longest_edge=256 * 256))),
        ('qwen2_5_vl', dict(size=dict(shortest_edge=1024, longest_edge=200 * 200))),
        ('internvl', dict(max_patches=12)),
        ('gemma3', dict(do_pan_and_scan=True, pan_and_scan_min_crop_size=32)),
        ('idefics3', dict(size=dict(longest_edge=128))),
    ],
)
def test_the_processors_options_are_passed_on(base_folder, kind, options):
    sample = Sample('Go?', [frame(0, 144, 256), frame(1, 64, 64)], ['No.'])
    model, default = on(base_folder(kind), processor=options), on(base_folder(kind))
    lengths = [each.measure(sample, False, {}).ids.count(FRAME) for each in (model, default)]
    assert lengths[0] > lengths[1]
    expected = expected_logits(model, Peer(base_folder(kind), **options), [sample])
    assert_close(model([sample]), expected, **CLOSE)


@needs_base
@pytest.mark.parametrize('kind', MAIN)
def test_users_text_stays_text(base_folder, kind):
    llm = on(base_folder(kind), frame_label='{camera}').llm
    added = llm.tokenizer.get_added_vocab()
    # Reasoning in an answer is refused, but the opening token alone may be mentioned.
    names = [{'<think>': 'a<think>', '</think>': 'a'}.get(name, name) for name in added]
    bits = [*names, '<', '|>', '\U000f0000', '{{ 7 * 7 }}', '{camera}', 'a']
    texts = st.lists(st.sampled_from(bits), min_size=1, max_size=4).map(''.join)

    def encoded(text):
        sample = Sample(text, [replace(frame(0), camera=text)], [text], [(text, text)])
        prompt = llm.prompts.encode(sample, True, words=[text])
        return prompt.ids + prompt.answer

    def markup(ids):
        return [token for token in ids if token == FRAME or token in added.values()]

    @settings(max_examples=25, deadline=None, derandomize=True)
    @given(texts)
    def check(text):
        assert markup(encoded(text)) == markup(encoded('\U000f0002'))
        assert llm.decode_prompt(encoded(text)) == llm.decode_prompt(encoded('\U000f0002')).replace(
            '\U000f0002', text
        )

    check()


@needs_base
def test_reasoning_is_off_by_default_and_never_in_the_answer(base_folder):
    folder, sample = base_folder('qwen3_5'), Sample('Go?', [], ['No.'])
    template = Peer(folder).processor.chat_template
    always = template.replace('enable_thinking is false', 'false')
    for llm in (on(folder).llm, on(folder, llm=dict(chat_template=always)).llm):
        assert llm.decode_prompt(llm.encode(sample, False).ids).endswith('<think>\n\n</think>\n\n')
        assert llm.detokenize(llm.tokenizer.encode('<think>Hm.</think>\n\nNo.')) == 'No.'
        assert llm.detokenize(llm.tokenizer.encode('No.<think>Or')) == 'No.'
        assert llm.detokenize(llm.tokenizer.encode('Hm.</think>No.')) == 'No.'
    llm = on(folder, llm=dict(thinking=True)).llm
    assert llm.decode_prompt(llm.encode(sample, False).ids).endswith('assistant\n<think>\n')
    assert llm.decode_prompt(llm.encode(sample, True).ids).endswith('</think>\n\n')
    assert llm.detokenize(llm.tokenizer.encode('It is red.</think>\n\nNo.')) == 'No.'
    assert llm.detokenize(llm.tokenizer.encode('It is red, and')) == ''
    for answer in ('<think>\nRed.\n</think>\n\nNo.', 'Red.</think>No.'):
        with pytest.raises(UserError, match='row 3: the answer has reasoning'):
            llm.encode(Sample('Go?', [], [answer], origin='row 3'), True)


@needs_base
@pytest.mark.parametrize(
    ('kind', 'text'),
    [
        ('qwen2_5_vl', 'Yes.<|im_end|>'),
        ('gemma3', 'Yes.<end_of_turn>'),
        ('idefics3', ' Yes.<end_of_utterance>'),
        ('llava', ' Yes.</s>'),
    ],
)
def test_an_answer_is_learnt_as_the_template_writes_it(base_folder, kind, text):
    llm = on(base_folder(kind)).llm
    assert llm.decode_prompt(llm.encode(Sample('Go?', [], ['Yes.']), True).answer) == text


@needs_base
@pytest.mark.parametrize('kind', ['qwen3_5', 'gemma3'])
def test_files_in_bf16_give_transformers_logits_and_one_fingerprint(tmp_path, kind):
    folder, samples = save_base(kind, tmp_path, torch.bfloat16), mixed_batch()
    model = on(folder)
    assert_close(model(samples), expected_logits(model, Peer(folder), samples), **CLOSE)
    narrow = build(dict(type='HoP', base=folder), precision='bf16', for_training=False)
    assert narrow.llm.lm.model.dtype == torch.bfloat16
    assert narrow.llm.lm.fingerprint == model.llm.lm.fingerprint
    with torch.no_grad():
        assert (narrow(samples) - model(samples)).norm() < 0.05 * model(samples).norm()


@needs_base
@every_family
def test_the_tiny_twin_keeps_the_family_and_its_processor(base_folder, kind):
    model = build(shrink(dict(type='HoP', base=base_folder(kind), **FUSED)))
    assert model.llm.lm.source is None and model.llm.width in (48, 64)
    sample = mixed_batch()[2]
    assert model.measure(sample, True, {}) == on(base_folder(kind)).measure(sample, True, {})
    assert model([sample], mode='loss')['loss'].isfinite()


@needs_base
@pytest.mark.parametrize('kind', ['gemma3', 'gemma4', 'qwen3_5_moe', 'internvl', 'llava_onevision'])
def test_a_true_size_config_shrinks(kind):
    config = transformers.AutoConfig.for_model(kind).to_dict()
    twin = transformers.AutoConfig.for_model(**shrink_architecture(config, vocab_size=320))
    with torch.device('meta'):
        model = transformers.AutoModelForImageTextToText.from_config(twin)
    assert model.num_parameters(exclude_embeddings=True) < 20e6
    kinds = [set(getattr(each.text_config, 'layer_types', ())) for each in (twin, type(twin)())]
    assert kinds[0] == kinds[1]


@needs_base
def test_a_plugin_registers_a_family(base_folder):
    class Mistral3(Family):
        copies_prefix = True

    with patch.dict(FAMILIES.module_dict, mistral3=Mistral3):
        model, samples = on(base_folder('mistral3')), with_a_shared_clip()
    assert model.llm.copies_prefix and __name__ in plugins_of(model)
    assert model(samples, mode='predict') == on(base_folder('mistral3'))(samples, mode='predict')


@needs_base
@pytest.mark.parametrize('kind', ['mistral3', 'gemma4'])
def test_patches_out_of_reach_leave_all_but_the_fusion(base_folder, kind, tmp_path):
    folder, samples, tower_of = base_folder(kind), mixed_batch(), Tower.of
    with patch.object(Tower, 'of', lambda model: replace(tower_of(model), taps=[0])):
        model = on(folder, hints=dict(light=dict(type=Brightness)), encoder=dict(freeze=False))
        with pytest.raises(
            UserError, match=r'ForConditionalGeneration cannot be reached, since its proj'
        ):
            on(folder, **FUSED)
    assert not list(model.adapter.parameters())
    with pytest.warns(HopmmWarning, match='projector is part of its encoder'):
        plain = model(samples, without_hints=['light'])
    assert_close(plain, expected_logits(model, Peer(folder), samples), **CLOSE)
    plain.sum().backward()
    assert all(weight.grad is not None for weight in model.encoder.parameters())
    save_parts(tmp_path, model.encoder, model.adapter, model.llm)
    assert_close(on(str(tmp_path))(samples), plain, **CLOSE)


@needs_base
def test_what_cannot_work_is_refused_with_the_reason(base_folder, tmp_path):
    folder = base_folder('gemma3')

    def refusal(base=folder, **options):
        with pytest.raises(UserError) as error:
            on(str(base), **options)([Sample('Go?', [frame(0)], ['No.'])])
        return str(error.value)

    def changed(name, config=None):
        copy = shutil.copytree(folder, tmp_path / name)
        settings = json.loads((copy / 'config.json').read_text())
        (copy / 'config.json').write_text(json.dumps(config(settings) if config else settings))
        return copy

    assert 'model.processor.max_pixels: Gemma3' in refusal(processor=dict(max_pixels=9))
    assert 'model.processor={' in refusal(processor=dict(size='large'))
    assert 'model.encoder: lora must be a dict' in refusal(encoder=dict(lora=8))
    assert '`thinking` True or False' in refusal(llm=dict(thinking='no'))
    assert 'model.reducer does not go' in refusal(reducer=dict(type='DropPadding'))
    assert 'model.encoder is a SigLIPEncoder' in refusal(encoder=dict(type='SigLIPEncoder'))
    assert 'no vision-language model' in refusal(changed('text', lambda c: c['text_config']))
    packed = changed('awq', lambda c: c | dict(quantization_config=dict(quant_method='awq')))
    assert 'its weights are quantized' in refusal(packed)
    ((wordless := changed('wordless')) / 'tokenizer.json').unlink()
    assert "the tokenizer's files, such as tokenizer.json, are missing" in refusal(wordless)
    ((bare := changed('bare')) / 'chat_template.jinja').unlink()
    assert 'has no chat template' in refusal(bare)
    tensors = load_file(bare / 'model.safetensors')
    tensors.pop(next(name for name in tensors if 'mm_input_projection' in name))
    save_file(tensors, changed('holed') / 'model.safetensors')
    assert 'it lacks model.multi_modal_projector.mm_input' in refusal(tmp_path / 'holed')

    with patch.dict(FAMILIES.module_dict, llava_onevision=Family):
        assert '2 frame(s), its processor gives other input_ids' in refusal(
            base_folder('llava_onevision')
        )
    tower_of = Tower.of  # as if the config did not tell which blocks the projector reads
    with patch.object(Tower, 'of', lambda model: replace(tower_of(model), taps=[0])):
        assert 'patches of Gemma3ForConditionalGeneration cannot be reached' in refusal()

    with pytest.raises(UserError, match=r'give it as `model\.base`'):
        build(
            load_config(
                'llava-1.5-7b_lingoqa', {'model.llm.pretrained': base_folder('qwen3_vl')}
            ).model
        )


@pytest.mark.skipif(HAS_QWEN3_VL, reason='for transformers 4')
def test_under_xtuners_pins_it_says_what_it_needs():
    for make in (build, shrink):
        with pytest.raises(UserError, match=r'model\.base needs transformers 5'):
            make(load_config('custom').model)


@pytest.mark.slow
@needs_base
def test_the_real_smolvlm_gives_transformers_logits():
    folder, options = downloaded(SMOLVLM), dict(size=dict(longest_edge=1024))
    sample = Sample('Why?', [frame(0, 120, 320)], ['A bus.'], [('Stop?', 'Yes.')])
    model = on(folder, processor=options)
    assert model.measure(sample, False, {}).ids.count(FRAME) == 3 * 64
    with torch.no_grad():
        expected = expected_logits(model, Peer(folder, **options), [sample])
        assert_close(model([sample]), expected, atol=1e-3, rtol=1e-4)
