"""`--format transformers`, opened through transformers' own Auto classes."""

import json
import shutil
import string
import sys

import pytest
import torch
import transformers as hf
from jinja2 import TemplateError
from mmengine.config import Config
from PIL import Image

from hopmm import HoPInferencer, UserError
from hopmm.apis.export import export
from hopmm.apis.export import plain as plain_export
from hopmm.config.loading import load_config
from hopmm.models.messages import chat_messages
from hopmm.models.tiny import shrink
from hopmm.structures import Sample
from tests import pretrained
from tests.apis.test_bases_end_to_end import quick_and_slow
from tests.apis.test_export import QWEN3_VL_PARTS, trained, with_llm
from tests.bases import KNOWN, UNKNOWN
from tests.helpers import (
    PAPER_PARTS,
    SMALL_PARTS,
    build,
    error_of,
    frame,
    needs_base,
    output_of,
    run_program,
    said,
)

pytestmark = needs_base
CLIP = [frame(0, 72, 128).pixels, frame(1, 64, 40).pixels]
NO_HINTS = dict(hints={}, fusion=None)
WORDS = dict(
    hints=dict(scene=dict(type='SceneWords', sources=dict(own=dict(type='ColumnFindings')))),
    fusion=None,
    frame_label='{camera}:',
)
CARS = [[dict(label='car', box=[0, 9, 12, 44])], [dict(label='bus', box=[20, 9, 38, 60])]]
CALL = dict(history=[('Go?', 'No.')], cameras=['front', 'back'], fields={'findings': CARS})


def inputs_for(folder, messages):
    return hf.AutoProcessor.from_pretrained(folder).apply_chat_template(
        messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors='pt'
    )


def assert_answers_as_hopmm(source, folder, images=CLIP, **call):
    ask = HoPInferencer(source)
    (expected,) = ask(images, 'Why?', 6, **call)
    inputs = inputs_for(folder, ask.messages(images, 'Why?', **call))
    output = hf.AutoModelForImageTextToText.from_pretrained(folder).generate(
        **inputs, max_new_tokens=6, output_logits=True, return_dict_in_generate=True
    )
    ids = output.sequences[0, inputs['input_ids'].shape[1] :]
    text = hf.AutoTokenizer.from_pretrained(folder).decode(ids, skip_special_tokens=True)
    log_prob = float(torch.cat(output.logits).log_softmax(-1).amax(-1).sum())
    assert (text.strip(), log_prob) == (
        expected['answer'],
        pytest.approx(expected['log_prob'], 5e-3),
    )


@pytest.mark.parametrize(
    ('parts', 'kind'),
    [
        (with_llm(lora=dict(r=2)) | NO_HINTS, 'idefics3'),
        (SMALL_PARTS | WORDS, 'smolvlm'),
        (with_llm(template='plain') | NO_HINTS, 'smolvlm'),
        (PAPER_PARTS | WORDS, 'llava'),
        (PAPER_PARTS | NO_HINTS | dict(encoder=dict(type='CLIPEncoder', view='stretch')), 'llava'),
        (QWEN3_VL_PARTS | WORDS, 'qwen3_vl'),
    ],
)
def test_three_parts_become_one_model_of_transformers(parts, kind, tmp_path):
    source, out = trained(shrink(parts), tmp_path / 'run'), tmp_path / 'out'
    export(source, out, format='transformers')
    assert hf.AutoConfig.from_pretrained(out).model_type == kind
    assert_answers_as_hopmm(source, out, **CALL)
    assert_answers_as_hopmm(source, out, images=None)
    if kind == 'llava' and parts['hints']:
        with pytest.raises(UserError, match=r'a SceneWords in model.hints'):
            build(shrink(parts | NO_HINTS) | dict(llm=dict(type='HFCausalLM', pretrained=str(out))))
    assert {path.suffix for path in out.iterdir()} <= {'.json', '.safetensors', '.jinja', '.md'}


@pytest.mark.parametrize(('legacy', 'template'), [(True, 'xtuner_vicuna'), (False, 'vicuna_v1')])
def test_a_sentencepiece_llm_without_an_image_token(tmp_path, legacy, template):
    merges = [('U', 'S'), ('\u2581', 'US'), ('\u2581', 'A'), ('\u2581', 'c'), ('\u2581', '\u2581')]
    symbols = [
        '<unk>',
        '<s>',
        '</s>',
        '\u2581',
        '\n',
        *string.printable[:94],
        *map(''.join, merges),
    ]
    vocabulary = {symbol: index for index, symbol in enumerate(symbols)}
    tokenizer = hf.LlamaTokenizer(vocabulary, merges, legacy=legacy, add_bos_token=True)
    tokenizer.save_pretrained(tmp_path / 'tokenizer')
    cfg = shrink(PAPER_PARTS | WORDS)
    cfg['llm'].update(tokenizer=str(tmp_path / 'tokenizer'), template=template)
    cfg['llm']['architecture']['vocab_size'] = len(symbols)
    source, out = trained(cfg, tmp_path / 'run'), tmp_path / 'out'
    export(source, out, format='transformers')
    assert hf.AutoConfig.from_pretrained(out).text_config.vocab_size == len(symbols) + 1
    assert_answers_as_hopmm(source, out, **CALL)


PROCESSORS = {
    'qwen3_5': dict(max_pixels=32 * 48),
    'idefics3': dict(do_image_splitting=False),
    'internvl': dict(crop_to_patches=False),
    'gemma3': dict(do_pan_and_scan=True, pan_and_scan_min_crop_size=8),
}


@quick_and_slow(KNOWN + UNKNOWN, 'qwen3_5', 'idefics3')
def test_a_base_keeps_its_resolution_its_words_and_its_lora(kind, base_folder, tmp_path):
    cfg = dict(type='HoP', base=base_folder(kind), llm=dict(lora=dict(r=2)))
    cfg |= dict(processor=PROCESSORS.get(kind)) | ({} if kind == 'llava_onevision' else WORDS)
    source, out = trained(cfg, tmp_path / 'run'), tmp_path / 'out'
    export(source, out, format='transformers')
    assert hf.AutoConfig.from_pretrained(out).model_type == kind
    assert_answers_as_hopmm(source, out, **CALL)


@pytest.mark.parametrize('thinking', [False, True])
def test_a_template_that_always_opens_the_reasoning(thinking, base_folder, tmp_path):
    template = hf.AutoProcessor.from_pretrained(base_folder('qwen3_5')).chat_template
    llm = dict(
        chat_template=template.replace('enable_thinking is false', 'false'), thinking=thinking
    )
    source = trained(dict(type='HoP', base=base_folder('qwen3_5'), llm=llm), tmp_path / 'run')
    export(source, tmp_path / 'out', format='transformers')
    messages = HoPInferencer(source).messages(None, 'Why?')
    processor = hf.AutoProcessor.from_pretrained(tmp_path / 'out')
    prompt = processor.apply_chat_template(messages, add_generation_prompt=True)
    assert prompt.endswith('<think>\n' if thinking else '</think>\n\n')


@pytest.fixture(scope='module')
def baseline(tmp_path_factory):
    folder = tmp_path_factory.mktemp('plain')
    export(
        trained(shrink(SMALL_PARTS | NO_HINTS), folder / 'run'),
        folder / 'out',
        format='transformers',
    )
    return folder / 'out'


def test_the_chat_template_writes_a_conversation_as_hopmm_trains_on_it(baseline):
    messages = [
        dict(role='system', content='Be brief.'),
        dict(role='user', content=[dict(type='image'), dict(type='text', text='Go?')]),
        dict(role='assistant', content='No.'),
        dict(role='user', content='Why?'),
        dict(role='assistant', content=[dict(type='text', text='A bus.')]),
    ]
    assert hf.AutoProcessor.from_pretrained(baseline).apply_chat_template(messages) == (
        '<|im_start|>User:<image>Be brief.\nGo?<end_of_utterance>\nAssistant: No.<end_of_utterance>'
        '\nUser: Why?<end_of_utterance>\nAssistant: A bus.<end_of_utterance>'
    )
    with pytest.raises(TemplateError, match='must come before a question'):
        hf.AutoProcessor.from_pretrained(baseline).apply_chat_template(messages[1::-1])


def test_a_plain_baseline_is_a_base_for_hopmm_again(baseline):
    source, again = (HoPInferencer(model) for model in (baseline.with_name('run'), baseline))
    assert said(again(CLIP, 'Why?', 6)) == said(source(CLIP, 'Why?', 6))


def test_messages_list_the_choices_as_the_card_says(baseline):
    model = HoPInferencer(baseline.with_name('run')).model
    sample = Sample('Is there a car ahead?', choices=['no', 'YES'])
    messages = chat_messages(model, sample)
    assert inputs_for(baseline, messages)['input_ids'][0].tolist() == (
        model.llm.encode(sample, False).ids
    )
    assert f'\n{messages[0]["content"][0]["text"]}\n' in (baseline / 'README.md').read_text()


@pytest.fixture(scope='module')
def with_words(base_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp('words')
    cfg = dict(type='HoP', base=base_folder('qwen3_5'), list_choices=False, **WORDS)
    export(trained(cfg, folder / 'run'), folder / 'out', format='transformers')
    return folder / 'out'


def test_the_cards_program_answers_as_the_source(baseline, with_words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(CLIP[0]).save('frame.jpg')
    for out, call in (baseline, {}), (with_words, dict(fields={'findings': []}, cameras=['front'])):
        card, printed = (out / 'README.md').read_text(), []
        program = card.split('```python')[1].split('```')[0].replace('=32', '=4')
        exec(program, {'print': printed.append})
        ask = HoPInferencer(out.with_name('run'))
        (expected,) = ask('frame.jpg', 'Is there a car ahead?', 4, **call)
        assert printed[0].strip() == expected['answer']
        assert ('HoPInferencer(' in program) == ('Do not list' in card) == (out == with_words)


def test_an_export_with_words_opens_only_with_them(with_words, tmp_path):
    with pytest.raises(UserError, match=r'exported from, or a config with a SceneWords in model.h'):
        HoPInferencer(with_words)
    cfg = dict(type='HoP', base=str(with_words), **WORDS)
    with pytest.raises(UserError, match=r"config with model.frame_label='{camera}:'$"):
        build(cfg | dict(frame_label=None))
    source, again = (
        HoPInferencer(with_words.with_name('run')),
        HoPInferencer(Config(dict(model=cfg, precision='fp32'))),
    )
    found, expected = (ask(CLIP, 'Go?', choices=['a', 'b'], **CALL)[0] for ask in (again, source))
    assert found['probabilities'] == pytest.approx(expected['probabilities'], abs=1e-3)
    assert not again.model.list_choices and build(cfg | dict(list_choices=True)).list_choices
    export(with_words.with_name('run'), tmp_path / 'own')
    with pytest.raises(UserError, match=r'a SceneWords in model.hints'):
        HoPInferencer(tmp_path / 'own' / 'base')


def test_an_export_without_a_marker_opens_and_a_later_marker_does_not(baseline, tmp_path):
    path = shutil.copytree(baseline, tmp_path / 'out') / 'config.json'
    config = json.loads(path.read_text())
    marker = config.pop('hopmm')
    path.write_text(json.dumps(config))
    model = HoPInferencer(path.parent).model
    assert not model.list_choices and not model.clip_settings(has_cameras=True)
    path.write_text(json.dumps(config | {'hopmm': marker | {'version': 3}}))
    with pytest.raises(UserError, match='upgrade hopmm'):
        HoPInferencer(path.parent)


def test_messages_refuse_text_that_would_become_a_control_token(baseline):
    with pytest.raises(UserError, match="would take <end_of_utterance> in 'Go<end"):
        HoPInferencer(baseline.with_name('run')).messages(CLIP, 'Go<end_of_utterance>?')


@pytest.mark.parametrize(
    ('parts', 'message'),
    [
        (SMALL_PARTS, 'its fusion stands between the frames and the LLM; .* by --engine-url'),
        (QWEN3_VL_PARTS, 'its fusion .* serve it with hopmm serve'),
        (PAPER_PARTS | NO_HINTS | dict(reducer=dict(type='DropPadding')), 'its reducer'),
        (PAPER_PARTS | NO_HINTS | dict(adapter=dict(type='MLPAdapter', pool_to=2)), 'no VLM like'),
    ],
)
def test_a_model_with_no_plain_form_is_pointed_to_its_route(parts, message, tmp_path):
    source = trained(shrink(parts), tmp_path / 'run')
    with pytest.raises(UserError, match=message):
        export(source, tmp_path / 'out', format='transformers')
    with pytest.raises(UserError, match=message):
        HoPInferencer(source).messages(CLIP, 'Why?')
    assert [path.name for path in tmp_path.iterdir()] == ['run']


@pytest.mark.parametrize(
    ('file', 'old', 'new', 'message'),
    [
        ('chat_template.jinja', 'User:', 'user:', 'gives other tokens'),
        ('config.json', '"silu"', '"relu"', "differ from the source's"),
    ],
)
def test_a_folder_that_answers_otherwise_does_not_appear(
    baseline, tmp_path, monkeypatch, capsys, file, old, new, message
):
    def write_wrongly(folder, model, write=plain_export.write_plain):
        write(folder, model)
        (folder / file).write_text((folder / file).read_text().replace(old, new))

    monkeypatch.setattr(plain_export, 'write_plain', write_wrongly)
    command = ['export', '--model', baseline.with_name('run'), '--format', 'transformers']
    assert message in error_of(capsys, *command, '--out', tmp_path / 'out')
    assert not list(tmp_path.iterdir())


WITHOUT_HOPMM = """
import sys
sys.modules['hopmm'] = None
from transformers import AutoModelForImageTextToText, AutoProcessor
model = AutoModelForImageTextToText.from_pretrained('out')
processor = AutoProcessor.from_pretrained('out')
content = [dict(type='image', path='frame.png'), dict(type='text', text='Is there a car?')]
inputs = processor.apply_chat_template(
    [dict(role='user', content=content)],
    add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors='pt')
ids = model.generate(**inputs, max_new_tokens=6)[0, inputs['input_ids'].shape[1]:]
print(processor.decode(ids, skip_special_tokens=True).strip())
"""


@pytest.mark.slow
def test_the_real_small_model_answers_without_hopmm(tmp_path, capsys):
    pretrained.downloaded(pretrained.SMOLVLM)
    cfg = load_config('smolvlm-256m_camvid', {'precision': 'fp32'})
    Image.fromarray(CLIP[0]).save(tmp_path / 'frame.png')
    command = ['export', '--model', 'smolvlm-256m_camvid', '--format', 'transformers']
    output_of(capsys, *command, '--out', tmp_path / 'out')
    assert 'HuggingFaceTB' not in json.dumps([p.read_text() for p in tmp_path.glob('out/*config*')])
    (expected,) = HoPInferencer(cfg)(tmp_path / 'frame.png', 'Is there a car?', 6)
    done = run_program(sys.executable, '-c', WITHOUT_HOPMM, cwd=tmp_path)
    assert done.stdout.strip() == expected['answer'] != '', done.stderr
