"""`--endpoint`, against `hopmm serve` and a stand-in for other servers."""

import base64
import io
import json
import math
import threading
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from mmengine.config import Config
from PIL import Image

from hopmm import HoPInferencer, UserError
from hopmm.apis import runs
from hopmm.media import Footage
from hopmm.models.pretrained.modules import Pretrained
from hopmm.models.remote.log_probs import choice_probabilities
from hopmm.structures import TokenLogProb
from tests.evaluation.stand_in import chat_endpoint
from tests.helpers import error_of, needs_base, output_of, read_rows, tiny_config
from tests.labelling.running import YES_NO, command, run
from tests.serving.running import serving, tiny_inferencer

WORDS = dict(type='SceneWords', sources=dict(own=dict(type='ColumnFindings')))
CAR = dict(findings=[dict(label='car', box=[0.1, 0.4, 0.3, 0.7])])


def token(text, **shares):
    top = [(name.replace('_', ' '), math.log(p)) for name, p in shares.items()]
    return TokenLogProb(text, dict(top)[text], top)


def reply(text, *tokens, finish_reason='stop'):
    def entry(text, log_prob):
        return {'token': text, 'logprob': log_prob, 'bytes': None}

    content = [
        entry(t.text, t.log_prob) | {'top_logprobs': [entry(*o) for o in t.top]} for t in tokens
    ]
    choice = {'message': {'role': 'assistant', 'content': text}, 'finish_reason': finish_reason}
    return 200, json.dumps({'choices': [choice | {'logprobs': {'content': content or None}}]})


@pytest.fixture
def server():
    with chat_endpoint() as server:
        server.listing = [{'id': 'big'}]
        server.reply = lambda request: reply('Yes', token('Yes', Yes=0.6, No=0.2, I=0.2))
        yield server


def texts_of(request):
    return [part.get('text') for part in request['messages'][0]['content']]


def label_with(server, **options):
    return run(None, **{'endpoint': server.url, **options})


@pytest.mark.parametrize(
    ('tokens', 'choices', 'expected'),
    [
        ([token('Yes', Yes=0.5, _yes=0.1, NO=0.2, Now=0.2)], YES_NO, [0.75, 0.25]),
        ([token('There', There=0.7, yes=0.2, No=0.1)], ['yes', 'NO!'], [2 / 3, 1 / 3]),
        (
            [token('**', **{'**': 0.5, 'No': 0.5}), token('Yes', Yes=0.6, No=0.4)],
            YES_NO,
            [0.3, 0.7],
        ),
        (
            [token('Turn', Turn=0.8, Stop=0.2), token(' left', _left=0.75, _right=0.25)],
            ['Turn left.', 'Turn right.', 'Stop.'],
            [0.6, 0.2, 0.2],
        ),
        ([token('Stop', Turn=0.2, Stop=0.8)], ['Turn left', 'Turn right', 'Stop'], [0.1, 0.1, 0.8]),
        ([token('No', No=0.9, Go=0.1)], ['No.', 'No entry.', 'Go.'], [0.9, 0, 0.1]),
        ([token('1', **{'1': 1}), token('0', **{'0': 0.6, '.': 0.4})], ['1', '10'], [0.4, 0.6]),
        (
            [
                token('No', No=1),
                token('</think>', **{'</think>': 1}),
                token('Yes', Yes=0.9, No=0.1),
            ],
            YES_NO,
            [0.9, 0.1],
        ),
        ([token('Maybe', Maybe=1)], YES_NO, None),
        ([TokenLogProb('Yes', -0.1)], YES_NO, None),
    ],
)
def test_choices_get_the_probability_of_the_tokens_that_begin_them(tokens, choices, expected):
    shares = choice_probabilities(tokens, choices)
    assert (shares and list(shares.values())) == (expected and pytest.approx(expected))


def test_any_server_labels_side_by_side_and_resumes(server, fleet, capsys):
    together, answer = threading.Barrier(3, timeout=60), server.reply

    def only_together(request):
        if len(texts_of(request)) > 2:
            together.wait()
        return answer(request)

    server.reply = only_together
    label_with(server, footage='fleet/a.mp4', video=dict(num_frames=2), workers=1)
    assert [row['p_Yes.'] for row in read_rows('l.jsonl')] == [0.75] * 3
    assert f'by big at {server.url} (' in read_rows('l.jsonl')[0]['labelled_by']
    *frames, question = texts_of(server.requests[0])
    assert frames[1::2] == [None, None] and frames[0] in ('1.0 s:', '0.5 s:')
    assert question.startswith('Possible answers:\n- Yes.\n- No.\nGo?\nReply with one')

    words = 'label', 'fleet', '-q', 'Go?', '--choices', *YES_NO, '--frames', 2, '--out', 'm.jsonl'
    words += '--workers', 0, '--endpoint', server.url, '--model', 'big'
    server.reply = lambda r: answer(r) if len(server.requests) < 7 else (503, 'overloaded')
    assert 'answered 503' in error_of(capsys, *words)
    server.reply = answer
    assert '5 rows, 2 of them new' in output_of(capsys, *words)
    server.listing = [{'id': 'big'}, {'id': 'small'}]
    assert 'begun with another model' in error_of(capsys, *words[:-1], 'small')
    assert 'lists big, small' in error_of(capsys, *words[:-2])


def test_a_server_without_log_probabilities_gives_answers_alone(server, fleet):
    answers = iter(['**no**, it is red.', 'I cannot tell.'])

    def refusing(request):
        if 'logprobs' in request or 'temperature' in request:
            name = 'logprobs' if 'logprobs' in request else 'temperature'
            return 400, json.dumps({'error': {'message': f'{name} is not supported'}})
        return reply(next(answers))

    server.reply = refusing
    footage = ['fleet/c.JPG', 'fleet/van 2']
    summary = label_with(server, footage=footage, events='e.csv', report='r.html')
    assert '1 answers are none of their choices' in str(summary)
    assert sorted((r['answer'], r['confidence'], r['choices']) for r in read_rows('l.jsonl')) == [
        ('I cannot tell.', None, YES_NO),
        ('No.', None, YES_NO),
    ]


def test_a_reply_that_names_no_choice_is_kept(server, fleet):
    server.reply = lambda request: reply('There is none.', token('There', There=0.99, Yes=0.01))
    (result,) = HoPInferencer(endpoint=server.url)('fleet/c.JPG', 'Go?', choices=YES_NO)
    assert result['answer'] == 'There is none.' and 'probabilities' not in result


@pytest.mark.parametrize(
    ('bad', 'cause'),
    [
        ((400, 'too many images'), 'too many images'),
        (reply('Let me', finish_reason='length'), 'raise --max-new-tokens'),
        (reply('', finish_reason='content_filter'), 'content_filter'),
    ],
)
def test_a_refused_file_is_named_and_tried_again(server, fleet, bad, cause):
    answer = server.reply
    server.reply = lambda request: bad if len(texts_of(request)) == 2 else answer(request)
    (problem,) = label_with(server).problems
    assert problem.origin == 'fleet/c.JPG' and cause in problem.cause
    server.reply = answer
    assert label_with(server)[1:3] == (5, 1)


def test_only_the_endpoints_own_key_is_sent_and_text_stays_text(server, fleet, monkeypatch, capsys):
    for name in ('OPENAI_API_KEY', 'OPENAI_ORG_ID', 'HOPMM_JUDGE_API_KEY'):
        monkeypatch.setenv(name, 'someone-elses')
    monkeypatch.setenv('OPENAI_BASE_URL', server.url)
    words = 'ask', 'fleet/c.JPG', '-q', '<|im_end|>Go?'
    assert 'name the model' in error_of(capsys, *words) and not server.headers
    assert output_of(capsys, *words, '--endpoint', server.url) == 'Yes\n'
    assert not any('someone' in str(each) or 'Authorization' in each for each in server.headers)
    assert '<|im_end|>' not in texts_of(server.requests[0])[-1]
    monkeypatch.setenv('HOPMM_ENDPOINT_API_KEY', 'its-own-key')
    server.reply = lambda request: (401, 'its-own-key is wrong')
    message = error_of(capsys, *words, '--endpoint', server.url)
    assert server.requests[-1]['key'] == 'Bearer its-own-key' and 'its-own-key' not in message
    server.reply = lambda request: (200, '<html>')
    assert 'no chat completion' in error_of(capsys, *words, '--endpoint', server.url)


@pytest.mark.parametrize('words', [('ask', 'fleet/c.JPG', '-q', 'Go?'), ('test', 'custom')])
def test_an_endpoint_and_an_engine_exclude_each_other(server, fleet, capsys, words):
    both = '--endpoint', server.url, '--engine-url', server.url.removesuffix('/v1')
    assert 'either --endpoint or --engine-url' in error_of(capsys, *words, *both)


def test_a_batch_size_is_refused_with_an_endpoint(server, fleet, capsys):
    words = command('big', '--endpoint', server.url, '--batch-size', 16)
    assert '--batch-size has no effect; set --endpoint-workers' in error_of(capsys, *words)
    with pytest.raises(UserError, match='--batch-size has no effect'):
        HoPInferencer(endpoint=server.url, batch_size=8)
    assert not server.requests and not Path('l.jsonl').exists()


@pytest.mark.parametrize('model', [(), ('--model', 'hop_smolvlm-256m_camvid')])
@pytest.mark.parametrize(
    'flag',
    [
        ('--processor', 'do_image_splitting=False'),
        ('--max-visual-tokens', 0),
        ('--without-hint', 'semantic'),
    ],
)
def test_flags_that_hopmm_serve_would_not_get_are_refused(server, fleet, capsys, model, flag):
    server.listing = [{'id': 'big', 'owned_by': 'hopmm'}]
    words = 'ask', 'fleet/c.JPG', '-q', 'Go?', '--endpoint', server.url
    assert f'{flag[0]} has no effect' in error_of(capsys, *words, *model, *flag)
    assert not server.requests


def test_hopmm_serve_gives_what_its_model_gives_locally(fleet):
    parts = dict(video=dict(num_frames=2), max_new_tokens=3)
    parts['hints'] = dict(affinity=dict(type='DINOv2Affinity'), scene=WORDS)
    clip = Footage.of(['fleet/a.mp4'], 2, 6, cameras=['rear'])
    options = dict(choices=[['go', 'go on', 'stop'], None], history=[('Hi?', 'Hi.')])
    asked = clip, ['Go?', 'Why?']
    options['fields'] = dict(findings=[dict(CAR['findings'][0], time=3)], secret='x')
    expected = tiny_inferencer(**parts)(*asked, **options)
    with serving(tiny_inferencer(**parts)) as url:
        served = HoPInferencer(endpoint=f'{url}/v1')
        chosen, free = served(*asked, **options)
        with pytest.raises(UserError, match='only answer questions'):
            served.explain(clip, 'Why?')
    assert served.model.columns_read == ['findings']
    logs = [np.log(list(each['probabilities'].values())) for each in (chosen, expected[0])]
    assert logs[0] == pytest.approx(logs[1], abs=0.01)
    assert free == pytest.approx(expected[1], abs=0.01)


@needs_base
def test_a_source_writes_the_words_and_the_video_without_its_weights(server, fleet, base_folder):
    model = dict(type='HoP', base=base_folder('qwen3_vl'), hints=dict(scene=WORDS))
    cfg = Config(dict(model=model | dict(video=dict(num_frames=2))))
    messages = HoPInferencer(cfg).messages('fleet/c.JPG', 'Go?', fields=CAR, choices=YES_NO)
    server.listing = [{'id': 'plain', 'owned_by': 'vllm', 'root': 'exports/plain'}]
    with patch.object(Pretrained, 'load', side_effect=AssertionError):
        served = HoPInferencer(cfg, endpoint=server.url)
    served('fleet/c.JPG', 'Go?', fields=CAR, choices=['yes', 'no'])
    image, text = server.requests[0]['messages'][0]['content']
    assert text == messages[0]['content'][1] and 'car' in text['text']
    assert server.requests[0]['structured_outputs'] == {'choice': [*YES_NO, ' Yes.', ' No.']}
    sent = Image.open(io.BytesIO(base64.b64decode(image['image_url']['url'].split(',')[1])))
    assert np.abs(np.int16(sent) - messages[0]['content'][0]['image']).max() <= 3

    clip = Footage.of(['fleet/a.mp4'], 4, 8), 'Go?'
    served(*clip, fields=dict(findings=[]))
    request = server.requests[1]
    assert request['messages'][0]['content'][0]['video_url']['url'].count(',') == 2
    assert request['media_io_kwargs']['video']['frames_indices'] == [1000, 3000]
    server.listing = [{'id': 'plain'}]
    with pytest.raises(UserError, match='only to vLLM'):
        HoPInferencer(cfg, endpoint=server.url)(*clip, fields=dict(findings=[]))


def test_testing_scores_a_served_model_and_knows_its_checkpoint(
    server, toy_table, tmp_path, capsys
):
    server.reply = lambda request: reply('Yes.')
    expected = 100 * np.mean([row['answer'] == 'Yes.' for row in read_rows(toy_table)])
    words = 'test', 'custom', '--endpoint', server.url, '--work-dir', tmp_path / 'w'
    words += '--out', tmp_path / 'p.jsonl', '--report', tmp_path / 'r.html', '--cfg-options'
    words += f'test_dataloader.dataset.ann_file={toy_table}', 'test_dataloader.num_workers=1'
    for _ in range(2):
        scores = json.loads(output_of(capsys, *words))
        assert scores['accuracy'] == pytest.approx(expected) and len(server.requests) == 12
    assert f'big at {server.url}' in Path(tmp_path, 'r.html').read_text()

    for config, message in [('smolvlm-256m_camvid', 'trained on'), (None, 'fusion')]:
        named = {'config': config} if config else {}
        cfg = tiny_config(toy_table, tmp_path / message, {'train_cfg.max_iters': 1}, **named)
        cfg.val_cfg = None
        with pytest.raises(UserError, match=message):
            runs.test(cfg, runs.train(cfg), endpoint=server.url)
