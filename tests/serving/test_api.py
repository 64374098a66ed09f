"""Through the real openai client, against servers that the tests start on loopback."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from urllib.request import urlopen

import numpy as np
import openai
import pytest

from hopmm import UserError
from hopmm.models import SigLIPEncoder
from hopmm.serving.limits import Limits
from hopmm.serving.reading import RequestReader
from hopmm.serving.server import create_app
from hopmm.structures import Progress
from tests.helpers import frame
from tests.readers.test_conversations import PARTS
from tests.serving.running import image_part, serving, tiny_inferencer, user, wait_until

A, B = frame(0).pixels, frame(1, 64, 40).pixels


@pytest.fixture(scope='module')
def ask():
    return tiny_inferencer()


@pytest.fixture(scope='module')
def url(ask):
    with serving(ask, max_frames=70, max_body_mb=1, max_megapixels=1, max_tokens=3500) as address:
        yield address


def chat(url, *messages, key='none', **options):
    client = openai.OpenAI(base_url=f'{url}/v1', api_key=key, max_retries=0, timeout=60)
    return client.chat.completions.create(model='any', messages=messages, **options)


def text_of(completion):
    return completion.choices[0].message.content


def requests_at(url):
    with urlopen(f'{url}/health') as response:
        return json.load(response)['requests']


def post(url, body, **headers):
    connection = HTTPConnection(url.removeprefix('http://'), timeout=60)
    headers = {'Content-Type': 'application/json', **headers}
    connection.request('POST', '/v1/chat/completions', body, headers)
    return connection


def test_images_and_history_give_the_inferencers_answer_whole_and_streamed(ask, url, monkeypatch):
    monkeypatch.setattr(ask.model.llm, 'detokenize', lambda ids: ' '.join(map(str, ids)))
    (expected,) = ask([A, B], 'Why?', 40, history=[('Be brief.\nGo?', 'No.')])
    messages = [{'role': 'system', 'content': 'Be brief.'}, user('Go?', A)]
    messages += [{'role': 'assistant', 'content': 'No.'}, user('Why?', B)]
    whole = chat(url, *messages, max_tokens=40)
    assert text_of(whole) == expected['answer'] and whole.choices[0].finish_reason == 'length'
    assert whole.usage.completion_tokens == 40 and whole.usage.prompt_tokens > 8

    options = dict(max_completion_tokens=40, stream=True, stream_options={'include_usage': True})
    *chunks, end, usage = chat(url, *messages, **options)
    assert ''.join(chunk.choices[0].delta.content for chunk in chunks) == expected['answer']
    assert len(chunks) > 5 and end.choices[0].finish_reason == 'length'
    assert usage.usage == whole.usage


@pytest.mark.parametrize(('parts', 'question', 'labels'), PARTS)
def test_parts_are_read_as_in_training(ask, parts, question, labels):
    content = [image_part(A) if part is None else {'type': 'text', 'text': part} for part in parts]
    body = json.dumps({'messages': [{'role': 'user', 'content': content}]})
    sample = RequestReader(ask.model, Limits()).read(body.encode())[1].sample
    assert (sample.question, sample.fields.get('frame_labels')) == (question, labels)


def test_a_stop_is_never_streamed_even_in_part(ask, url, monkeypatch):
    def generate(samples, visual, length, listener):
        texts = ['Go', 'Go \ufffd', 'Go é E', 'Go é Ex', 'Go é Ex EN', 'Go é Ex END', 'never']
        assert not all(listener(0, Progress(t, 1, n, False)) for n, t in enumerate(texts[:-1]))

    monkeypatch.setattr(ask.model.llm, 'generate', generate)
    *chunks, end = chat(url, user('Go?'), stop='END', stream=True)
    assert [chunk.choices[0].delta.content for chunk in chunks] == ['Go', ' é ', 'Ex', ' ']
    assert end.choices[0].finish_reason == 'stop'


@pytest.mark.parametrize('stream', [False, True])
@pytest.mark.parametrize(
    ('messages', 'options', 'message'),
    [
        ([user('Go?', image_part(url=__file__))], {}, 'no URL or path is opened'),
        ([user('Go?', image_part(url=f'file://{__file__}'))], {}, 'no URL or path is opened'),
        ([user('Go?', image_part(url='data:image/png;base64,A'))], {}, 'base64 is damaged'),
        ([user('Go?', A, image_part(B, format='TIFF'))], {}, 'image 2: it is none of JPEG'),
        ([user('Go?', image_part(url=image_part(A)['image_url']['url'][:202]))], {}, 'image 1'),
        (
            [user('Go?', *[np.zeros((800, 800), np.uint8)] * 2)],
            {},
            'image 2: the images come to over 1 ',
        ),
        ([user('Go?', *[A] * 71)], {}, '71 images, and the limit is 70'),
        ([user('Go?')], dict(max_tokens=3501), 'the limit is 3500'),
        ([user('a' * 500, *[A] * 70)], dict(max_tokens=3400), 'the LLM takes 4096'),
        ([user('a' * 100_001)], {}, 'the limit is 100000'),
        ([user('Go?')], {'extra_body': {'fields': {'a': 'a' * 100_001}}}, 'the limit is 100000'),
        ([user('Go?')], {'extra_body': {'fields': {'a': [0] * 250_001}}}, '250,000 JSON values'),
        ([user('Go?')], {'extra_body': {'images': ['a']}}, 'images: this server does not'),
        ([user('Go?')], {'extra_body': {'repetition_penalty': 1.2}}, 'repetition_penalty: this'),
        ([user('Go?')], {'extra_body': {'add_generation_prompt': False}}, 'add_generation_prompt'),
        ([user('Go?')], dict(frequency_penalty=2), 'frequency_penalty: this'),
        ([user('Go?')], dict(presence_penalty=-0.5), 'presence_penalty: this'),
        ([user('Go?', {**image_part(A), 'detail': 'low'})], {}, 'detail: this'),
        ([user('Go?')], dict(tool_choice='required'), 'tool_choice: this'),
        ([{**user('Go?'), 'images': ['a']}], {}, 'messages.0.images: this'),
        ([user('Go?', {**image_part(A), 'max_pixels': 9})], {}, 'max_pixels: this'),
        ([user('Go?', {**image_part(A), 'type': 'text', 'text': ''})], {}, 'image_url: this'),
        ([user('Go?', {'type': 'image_url', 'image_url': dict(url='', crop=1)})], {}, 'crop: this'),
        ([user(' ', A)], {}, 'is empty'),
        ([user('Go?'), {'role': 'assistant', 'content': 'No'}], {}, 'end with a question'),
        ([{'role': 'tool', 'content': 'x'}], {}, 'messages.0.role'),
        ([], {}, 'messages: List should have at least 1'),
        ([user('Go?')], dict(n=2), 'n: Input should be 1'),
        ([user('Go?')], dict(logit_bias={'1': 1}), 'logit_bias: this server does not support it'),
        ([user('Go?')], dict(max_tokens=0), 'max_tokens'),
        ([user('Go?')], dict(response_format={'type': 'json_object'}), 'response_format'),
    ],
)
def test_a_bad_request_is_refused_before_the_model(
    ask, url, monkeypatch, messages, options, message, stream
):
    monkeypatch.setattr(ask.model, 'forward', None)
    with pytest.raises(openai.BadRequestError, match=message) as refusal:
        chat(url, *messages, **options, stream=stream)
    assert refusal.value.type == 'invalid_request_error'


def test_harmless_fields_leave_the_answer_as_it_is(url):
    image = image_part(A)
    image['image_url']['detail'] = 'auto'
    reply = chat(url, user('Go?'), max_tokens=2).choices[0].message.model_copy()
    reply.content = 'No.'
    options = dict(seed=1, user='me', store=False, metadata={'a': 'b'}, n=1, tools=[])
    options |= dict(tool_choice='auto', logprobs=False, modalities=['text'], presence_penalty=0)
    extra = dict(top_k=5, repetition_penalty=1.0, images=[], unheard_of=None)
    extra |= dict(frequency_penalty=0.0, reasoning_effort='none', max_completion_tokens=9)
    messages = [{**user('Go?', image), 'name': 'me'}, reply.model_dump(), user('Why?')]
    plain = [user('Go?', A), {'role': 'assistant', 'content': 'No.'}, user('Why?')]
    answer = chat(url, *messages, max_tokens=4, **options, extra_body=extra)
    expected = chat(url, *plain, max_tokens=4)
    assert (text_of(answer), answer.usage) == (text_of(expected), expected.usage)


def test_a_url_is_not_fetched(url):
    with socket.create_server(('127.0.0.1', 0)) as bait:
        with pytest.raises(openai.BadRequestError):
            chat(
                url, user('Go?', image_part(url=f'http://127.0.0.1:{bait.getsockname()[1]}/a.png'))
            )
        bait.setblocking(False)
        with pytest.raises(BlockingIOError):
            bait.accept()


@pytest.mark.parametrize(
    ('body', 'headers', 'status'),
    [
        (b'{"messages": ', {}, 400),
        (b'[' * 100_000, {}, 400),
        (b'{"messages": [{"role": "user", "content": "\\ud800"}]}', {}, 400),
        (b'{}', {'Content-Type': 'text/plain'}, 415),
        (b'', {'Content-Length': '1000001'}, 413),
        ([b' ' * 600_000] * 2, {}, 413),  # in chunks, with no stated length
    ],
    ids=range(6),
)
def test_a_bad_body(url, body, headers, status):
    response = post(url, body, **headers).getresponse()
    assert response.status == status and json.load(response)['error']['message']


def test_the_key_guards_all_but_health(ask):
    with serving(ask, api_key='secret') as url:
        with pytest.raises(openai.AuthenticationError):
            chat(url, user('Go?'), key='secre')
        with pytest.raises(openai.AuthenticationError):
            openai.OpenAI(base_url=f'{url}/v1', api_key='x').models.list()
        client = openai.OpenAI(base_url=f'{url}/v1', api_key='secret')
        assert list(client.models.list()) == [client.models.retrieve('tiny')]
        assert chat(url, user('Go?'), key='secret').choices and requests_at(url) == 0


def test_clients_get_the_checkpoints_name_without_its_path(ask, monkeypatch):
    monkeypatch.setattr(ask, 'checkpoint', '/runs/hop/best', raising=False)
    with serving(ask) as url:
        (card,) = openai.OpenAI(base_url=f'{url}/v1', api_key='none').models.list()
        assert card.checkpoint == chat(url, user('Go?')).system_fingerprint == 'best'


class Gate:
    """Holds the model at the start of each batch, and lists the batches."""

    def __init__(self, model):
        self.batches, self.open = [], threading.Event()
        model.register_forward_pre_hook(self.wait)

    def wait(self, _, inputs):
        self.batches.append(sorted(sample.question for sample in inputs[0]))
        assert self.open.wait(60)


def test_waiting_requests_run_as_one_batch_on_one_encoding_and_a_full_queue_says_429(monkeypatch):
    ask, questions = tiny_inferencer(), ['a', 'b', 'c']
    expected = [ask([A, B], q, 3 + n)[0]['answer'] for n, q in enumerate(questions)]
    ask.model.feature_cache.clear()
    with serving(ask, max_queue=4) as url, ThreadPoolExecutor(4) as clients:
        gate, encoded, extract = Gate(ask.model), [], SigLIPEncoder.extract
        monkeypatch.setattr(SigLIPEncoder, 'extract', lambda *a: encoded.append(1) or extract(*a))
        first = clients.submit(chat, url, user('first', A))
        wait_until(lambda: gate.batches)
        rest = [
            clients.submit(chat, url, user(question, A, B), max_tokens=3 + n)
            for n, question in enumerate(questions)
        ]
        wait_until(lambda: requests_at(url) == 4)
        with pytest.raises(openai.RateLimitError):
            chat(url, user('one too many'))
        threading.Timer(1, gate.open.set).start()  # by when their images are decoded
        assert [text_of(each.result()) for each in rest] == expected and first.result()
    assert gate.batches == [['first'], questions] and len(encoded) == 2


@pytest.mark.parametrize('stream', [False, True])
def test_a_client_that_leaves_frees_its_slot_and_the_model(stream):
    ask, steps = tiny_inferencer(), []
    ask.model.llm.lm.register_forward_hook(lambda *_: steps.append(1))
    with serving(ask, max_queue=2) as url:
        gate, leaving = Gate(ask.model), []
        for count, question in enumerate(['running', 'waiting'], start=1):
            body = json.dumps(dict(messages=[user(question)], max_tokens=500, stream=stream))
            leaving.append(post(url, body))
            wait_until(lambda count=count: gate.batches and requests_at(url) == count)
        for connection in leaving:
            connection.close()
        wait_until(lambda: requests_at(url) == 0)
        gate.open.set()
        chat(url, user('stays'), max_tokens=1)
    assert gate.batches == [['running'], ['stays']] and len(steps) == 2


def test_a_client_that_leaves_in_mid_stream_stops_its_answer():
    ask, steps, gone = tiny_inferencer(), [], threading.Event()
    ask.model.llm.lm.register_forward_hook(
        lambda *_: steps.append(len(steps) < 30 or gone.wait(60))
    )
    with serving(ask) as url:
        with chat(url, user('Why?', A), max_tokens=500, stream=True) as stream:
            next(stream)
        wait_until(lambda: requests_at(url) == 0)
        gone.set()
        chat(url, user('Go?'), max_tokens=1)
    assert len(steps) <= 32


def test_one_requests_fault_is_not_its_batch_mates():
    ask = tiny_inferencer()

    def refuse(_, inputs):
        for sample in inputs[0]:
            if fault := sample.fields.get('fault'):
                raise {'user': UserError, 'bug': KeyError}[fault]('secret' * (fault == 'bug'))

    with serving(ask) as url, ThreadPoolExecutor(4) as clients:
        gate = Gate(ask.model)
        ask.model.register_forward_pre_hook(refuse)
        clients.submit(chat, url, user('first'))
        wait_until(lambda: gate.batches)
        good, user_fault, bug = (
            clients.submit(chat, url, user('Go?'), extra_body={'fields': {'fault': fault}})
            for fault in ('', 'user', 'bug')
        )
        threading.Timer(1, gate.open.set).start()
        assert text_of(good.result()) and user_fault.exception().status_code == 400
        assert bug.exception().status_code == 500 and 'secret' not in str(bug.exception())


def test_an_app_takes_no_empty_key(ask):
    with pytest.raises(UserError, match='the API key is empty'):
        create_app(ask, api_key='')


def test_a_request_gives_findings_as_a_list_and_never_as_a_path(tmp_path):
    scene = dict(type='SceneWords', sources=dict(own=dict(type='ColumnFindings')))
    ask, cars = tiny_inferencer(hints=dict(scene=scene)), [dict(label='car', box=[0, 9, 12, 44])]
    (tmp_path / 'found.json').write_text(json.dumps(cars))
    with serving(ask) as url:
        reply = chat(url, user('Go?', A), max_tokens=6, extra_body={'fields': {'findings': cars}})
        assert text_of(reply) == ask(A, 'Go?', 6, fields={'findings': cars})[0]['answer']
        with pytest.raises(openai.BadRequestError, match='may be opened here'):
            fields = {'findings': str(tmp_path / 'found.json')}
            chat(url, user('Go?', A), extra_body={'fields': fields})
