"""vLLM behind hopmm: the same answers as with the LLM in the process."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

from hopmm import HoPInferencer, UserError
from hopmm.apis.export import export
from hopmm.config.loading import load_config
from hopmm.models import WordHint
from hopmm.models.tiny import shrink
from hopmm.registry import HINTS
from tests.apis.test_bases_end_to_end import quick_and_slow
from tests.apis.test_export import CLIP, QWEN3_VL_PARTS, trained
from tests.apis.test_plain_export import CALL, WORDS
from tests.helpers import (
    HAS_QWEN3_VL,
    HOP,
    PAPER_PARTS,
    SMALL_PARTS,
    error_of,
    free_port,
    needs_base,
    output_of,
    read_rows,
    run_options,
    said,
)
from tests.serving.running import serving, user, wait_until
from tests.serving.stand_in_engine import engine_for
from tests.serving.test_api import A, chat, post, requests_at, text_of

CHOICES = ['Yes.', 'Yes, slowly.', 'No.']


def exported(cfg, folder, **options):
    export(trained(cfg, folder / 'run'), folder / 'out', **options)
    return folder / 'out'


@pytest.fixture(scope='module')
def out(tmp_path_factory):
    cfg = shrink(load_config(HOP).to_dict()['model']) | {'max_new_tokens': 6}
    return exported(cfg, tmp_path_factory.mktemp('engine'))


@pytest.fixture
def engine(out):
    with engine_for(out / 'llm') as server:
        yield server


@pytest.fixture
def url(out, engine):
    with serving(HoPInferencer(out, engine_url=engine.url)) as address:
        engine.requests.clear()
        yield address


def assert_same_answers(out, engine_url, **call):
    call = dict(images=CLIP, questions=['Why <s>?', 'Go?', 'And?'], max_new_tokens=8, **call)
    local, remote = (
        HoPInferencer(out, engine_url=each)(**call, choices=[None, CHOICES, None])
        for each in (None, engine_url)
    )
    for key in ('answer', 'finish_reason'):
        assert [each[key] for each in remote] == [each[key] for each in local]
    assert [r['log_prob'] for r in remote] == pytest.approx(
        [r['log_prob'] for r in local], abs=1e-3
    )
    assert remote[1]['probabilities'] == pytest.approx(local[1]['probabilities'], abs=1e-4)


def test_a_fused_model_answers_alike_and_loads_only_its_embeddings(out, engine, tmp_path):
    assert_same_answers(out, f'{engine.url}/v1/', history=[('Go?', 'No.')])
    weights = shutil.copytree(out, tmp_path / 'copy') / 'llm' / 'model.safetensors'
    name = 'model.embed_tokens.weight'
    save_file({name: load_file(weights)[name].clone()}, weights)
    ask = HoPInferencer(tmp_path / 'copy', engine_url=engine.url)
    assert said(ask(None, 'Why?')) == said(HoPInferencer(out)(None, 'Why?'))
    assert len(list(ask.model.llm.parameters())) == 1


@needs_base
@pytest.mark.parametrize('choices', [None, CHOICES])
def test_an_explanation_lacks_only_the_llms_attention(out, engine, choices):
    local, remote = (
        HoPInferencer(out, engine_url=url).explain(CLIP, 'Go?', choices=choices)
        for url in (None, engine.url)
    )
    assert remote.answers == local.answers and local.frame_shares() and not remote.frame_shares()
    assert remote.probabilities == pytest.approx(local.probabilities, abs=1e-3)


@pytest.mark.skipif(not HAS_QWEN3_VL, reason='Gemma 3 needs a newer transformers')
def test_words_and_an_llm_that_scales_its_embeddings(tmp_path):
    cfg = shrink(PAPER_PARTS | WORDS)
    cfg['llm']['architecture'].update(model_type='gemma3_text', head_dim=8, num_key_value_heads=1)
    out = exported(cfg, tmp_path)
    with engine_for(out / 'llm') as engine:
        assert_same_answers(out, engine.url, **CALL)


@needs_base
@quick_and_slow(['idefics3', 'smolvlm', 'internvl', 'llava', 'llava_onevision'], 'idefics3')
def test_a_base_that_reads_only_embeddings(kind, base_folder, tmp_path):
    hints = shrink(SMALL_PARTS)['hints'] | WORDS['hints']
    cfg = dict(type='HoP', base=base_folder(kind), hints=hints, fusion=dict(type='Concatenation'))
    out = exported(cfg | {'frame_label': '{camera}:'}, tmp_path)
    with engine_for(out / 'base') as engine:
        assert_same_answers(out, engine.url, **CALL)


@needs_base
@pytest.mark.parametrize('kind', ['parts', 'qwen2_5_vl', 'gemma3', 'glm4v'])
def test_a_base_that_needs_more_is_pointed_to_the_plain_export(kind, base_folder, tmp_path):
    model = (
        trained(shrink(QWEN3_VL_PARTS), tmp_path / 'run') if kind == 'parts' else base_folder(kind)
    )
    with pytest.raises(UserError, match=r'would drop those .* --format transformers'):
        HoPInferencer(model, engine_url=f'http://127.0.0.1:{free_port()}')


@needs_base
def test_a_thinking_model_chooses_without_reasoning(base_folder, tmp_path):
    template = transformers.AutoProcessor.from_pretrained(base_folder('internvl')).chat_template
    template += '{{ "Let me think." if add_generation_prompt and enable_thinking }}'
    llm = dict(chat_template=template, thinking=True)
    out = exported(dict(type='HoP', base=base_folder('internvl'), llm=llm), tmp_path)
    with engine_for(out / 'base') as engine:
        assert_same_answers(out, engine.url)


def test_the_probe_gets_the_fields_that_a_hint_needs(tmp_path):
    @HINTS.register_module(force=True)
    class SpeedWords(WordHint):
        reads = ('fields',)

        def __init__(self, text_width):
            super().__init__()
            self.out_width = text_width

        def describe(self, features, context):
            return [f' {row["speed"]} m/s.' for row in context.fields]

    cfg = shrink(SMALL_PARTS) | dict(hints=dict(speed=dict(type='SpeedWords')), fusion=None)
    try:
        out = exported(cfg, tmp_path, fields={'speed': 3})
    finally:
        del HINTS.module_dict['SpeedWords']
    assert (out / 'llm' / 'hopmm_probe.json').is_file()


def test_an_engine_with_other_weights_is_refused_at_the_start(out, engine):
    with torch.no_grad():
        engine.model.model.layers[0].mlp.down_proj.weight *= 1.1
    with pytest.raises(UserError, match=r'does not hold this model .* --dtype float32'):
        HoPInferencer(out, engine_url=engine.url)


def test_a_bf16_export_allows_for_rounding_but_not_for_another_model(out, engine, tmp_path):
    export(out, tmp_path / 'half', dtype='bf16')
    with engine_for(tmp_path / 'half' / 'llm', torch.bfloat16) as half:
        assert HoPInferencer(tmp_path / 'half', engine_url=half.url)(CLIP, 'Why?')[0]['answer']
    torch.nn.init.normal_(engine.model.model.layers[0].mlp.down_proj.weight)
    with pytest.raises(UserError, match='does not hold this model'):
        HoPInferencer(tmp_path / 'half', engine_url=engine.url)


def test_mistakes_at_the_start_name_their_remedy(out, engine, tmp_path, monkeypatch, capsys):
    Image.fromarray(A).save(tmp_path / 'a.png')

    def refusal(*flags, model=out):
        return error_of(capsys, 'ask', tmp_path / 'a.png', '-q', 'Go?', '--model', model, *flags)

    good = '--engine-url', engine.url
    assert 'hopmm export --model' in refusal(*good, model=out.with_name('run'))
    assert 'cannot be reached' in refusal('--engine-url', f'http://127.0.0.1:{free_port()}')
    assert 'status 404' in refusal('--engine-url', f'{engine.url}/other')
    assert 'secret' not in refusal('--engine-url', 'http://me:secret@127.0.0.1:1')
    assert 'goes with --engine-url' in refusal('--engine-timeout', 5)
    assert 'above 0' in refusal(*good, '--engine-timeout', 'nan')
    engine.max_model_len = 10
    assert 'the LLM takes 10' in refusal(*good)
    engine.key = 'secret'
    assert 'set HOPMM_ENGINE_API_KEY' in refusal(*good)
    monkeypatch.setenv('HOPMM_ENGINE_API_KEY', 'secret')
    assert HoPInferencer(out, engine_url=engine.url).model.llm.max_length == 10


def test_testing_gives_the_same_predictions(out, engine, toy_table, tmp_path, capsys):
    options = [f'{k}={v}' for k, v in run_options(toy_table, tmp_path).items() if 'model' not in k]
    for name, flags in (('local', []), ('remote', ['--engine-url', engine.url])):
        output_of(
            capsys, 'test', HOP, out, '--out', tmp_path / name, *flags, '--cfg-options', *options
        )
    local, remote = (
        [row['answer'] for row in read_rows(tmp_path / n)] for n in ('local', 'remote')
    )
    assert remote == local and sum(r['max_tokens'] == 6 for r in engine.requests) == len(local)


def test_labelling_stops_when_the_engine_does_and_blames_no_file(out, engine, tmp_path, capsys):
    (tmp_path / 'frames').mkdir()
    for number, pixels in enumerate(CLIP):
        Image.fromarray(pixels).save(tmp_path / 'frames' / f'{number}.png')
    label = ['label', tmp_path / 'frames', '-q', 'Go?', '--model', out, '--workers', 0, '--out']
    remote = [*label, tmp_path / 'remote.jsonl', '--engine-url', engine.url]
    engine.before_event = lambda _, request, __: request['max_tokens'] > 1 and 'die'
    assert 'broke off its answer' in error_of(capsys, *remote)
    engine.before_event = lambda *_: None
    output_of(capsys, *remote)
    output_of(capsys, *label, tmp_path / 'local.jsonl')
    answers = [
        [r['answer'] for r in read_rows(tmp_path / f'{n}.jsonl')] for n in ('local', 'remote')
    ]
    assert answers[0] == answers[1] and len(answers[0]) == 2


@pytest.mark.parametrize(
    'options',
    [
        dict(logprobs=True, top_logprobs=3),
        dict(temperature=0.8, seed=3, logprobs=True),
        dict(logprobs=True, top_logprobs=2, extra_body={'structured_outputs': {'choice': CHOICES}}),
    ],
)
def test_the_server_answers_as_without_an_engine(out, url, options):
    with serving(HoPInferencer(out)) as local_url:
        local, remote = (chat(each, user('Why?', A), **options) for each in (local_url, url))
    assert (text_of(remote), remote.usage) == (text_of(local), local.usage)
    for ours, theirs in zip(*(r.choices[0].logprobs.content for r in (local, remote)), strict=True):
        for own, other in zip(
            [ours, *ours.top_logprobs], [theirs, *theirs.top_logprobs], strict=True
        ):
            assert (own.token, own.logprob) == (other.token, pytest.approx(other.logprob, abs=1e-3))
    chunks = chat(url, user('Why?', A), stream=True, **options)
    assert ''.join(chunk.choices[0].delta.content or '' for chunk in chunks) == text_of(local)


def test_a_stop_string_ends_the_request_in_the_engine(out, engine):
    ask = HoPInferencer(out, engine_url=engine.url)
    ask.model.llm.detokenize = lambda ids: ' '.join(map(str, range(len(ids))))
    engine.before_event = lambda handler, _, n: n == 4 and handler.wait_for_the_client_to_leave()
    with serving(ask) as url:
        assert text_of(chat(url, user('Why?', A), max_tokens=99, stop='2 3')) == '0 1 '
    wait_until(lambda: engine.cancelled == 1)


def test_no_answer_waits_for_a_longer_one(url, engine):
    short_is_done = threading.Event()
    engine.before_event = lambda _, request, n: (
        request['max_tokens'] == 9 and not short_is_done.wait(60)
    )
    with ThreadPoolExecutor() as clients:
        long = clients.submit(chat, url, user('Why?', A), max_tokens=9)
        wait_until(lambda: engine.requests)
        assert chat(url, user('Go?', A), max_tokens=2).choices and not long.done()
        short_is_done.set()
        assert long.result().choices


@pytest.mark.parametrize(('stream', 'tokens'), [(False, 0), (False, 3), (True, 0), (True, 3)])
def test_a_client_that_leaves_cancels_its_request_there(url, engine, stream, tokens):
    is_held = threading.Event()

    def hold(handler, request, number):
        if number == tokens:
            is_held.set()
            return handler.wait_for_the_client_to_leave()

    engine.before_event = hold
    connection = post(url, json.dumps(dict(messages=[user('Why?', A)], stream=stream)))
    assert is_held.wait(60)
    connection.close()
    wait_until(lambda: engine.cancelled == 1 and requests_at(url) == 0)


@pytest.mark.parametrize(
    ('event', 'message'),
    [
        ('die', 'broke off its answer'),
        ({'error': {'message': 'secret path'}}, 'failed'),
        ({'secret': 1}, 'does not answer as vLLM does'),
        ('slow', r'gave no answer within 0\.3 s'),
        ('down', 'cannot be reached'),
    ],
)
def test_a_failing_engine_gives_503_and_keeps_its_address(out, engine, event, message):
    ask = HoPInferencer(out, engine_url=engine.url)
    engine.before_event = lambda *_: event
    if event == 'slow':
        ask.model.llm.engine.timeout = 0.3
        engine.before_event = lambda handler, *_: handler.wait_for_the_client_to_leave()
    elif event == 'down':
        ask.model.llm.engine.url = f'http://127.0.0.1:{free_port()}'
    with serving(ask) as url:
        for stream in (False, True):
            with pytest.raises(openai.InternalServerError, match=message) as refusal:
                chat(url, user('Why?', A), stream=stream)
            assert (refusal.value.status_code, refusal.value.code) == (503, 'engine_unavailable')
            assert not any(text in str(refusal.value) for text in ('127.0.0.1', 'secret'))


@pytest.mark.parametrize('field', ['prompt_embeds', 'engine_url'])
def test_a_client_sends_no_embeddings_and_chooses_no_address(url, engine, field):
    with pytest.raises(openai.BadRequestError, match=f'{field}: this server does not support'):
        chat(url, user('Go?'), extra_body={field: engine.url})
    with pytest.raises(openai.BadRequestError):
        chat(url, user('Go?', {'type': 'prompt_embeds', 'data': 'AAAA'}))
    assert not engine.requests
