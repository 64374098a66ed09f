"""Sampling, log-probabilities, choices, videos and metrics, through the real openai client."""

import asyncio
import base64
import math
from collections import Counter
from dataclasses import replace
from urllib.request import Request, urlopen

import openai
import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families

from hopmm import UserError
from hopmm.serving.batching import Batcher
from hopmm.serving.limits import Limits
from hopmm.serving.protocol import ApiError
from hopmm.serving.reading import RequestReader
from hopmm.structures import Frame, Progress, Sample, Sampling
from tests.layouts import write_video
from tests.serving.running import serving, tiny_inferencer, user, wait_until
from tests.serving.test_api import A, chat, requests_at, text_of

CHOICES = ['Yes.', 'No.', 'Later']
CHOOSING = {'structured_outputs': {'choice': CHOICES}}


@pytest.fixture(scope='module')
def ask():
    return tiny_inferencer()


@pytest.fixture(scope='module')
def url(ask):
    with serving(ask, max_frames=11, max_megapixels=1, max_video_frames=50) as address:
        yield address


def generate(ask, **options):
    """transformers' own `generate`, on hopmm's embeddings."""
    (inputs,) = ask.embed(A, 'Why?')
    return ask.model.llm.lm.model.generate(
        inputs_embeds=inputs['inputs_embeds'],
        max_new_tokens=6,
        eos_token_id=list(ask.model.llm.prompts.stop_ids),
        pad_token_id=0,
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )


@pytest.mark.parametrize(
    'options',
    [dict(temperature=0.7), dict(top_p=0.3), dict(temperature=2.0, top_k=9, top_p=0.8, min_p=0.5)],
)
def test_sampling_draws_what_transformers_draws_from_that_seed(ask, url, options):
    texts = set()
    for seed in range(3):
        torch.manual_seed(seed)
        ids = generate(ask, do_sample=True, **{'top_k': 0, **options}).sequences[0]
        texts.add(text := text_of(chat(url, user('Why?', A), seed=seed, extra_body=options)))
        assert text == ask.model.llm.detokenize(ids)
    assert len(texts) == 3


def test_without_a_seed_answers_differ_and_without_sampling_they_are_greedy(ask, url):
    assert len({text_of(chat(url, user('Why?', A), temperature=2)) for _ in range(4)}) > 1
    for options in (
        {},
        dict(seed=1),
        dict(temperature=0, top_p=0.9),
        dict(temperature=1e-30),
        dict(top_p=0),
        dict(temperature=2, extra_body={'do_sample': False}),
    ):
        assert text_of(chat(url, user('Why?', A), **options)) == ask(A, 'Why?')[0]['answer']


def test_batch_mates_do_not_change_a_draw(ask):
    plain = Sample('Why?', [Frame(A)])
    batch = [plain, *(replace(plain, sampling=Sampling(seed=seed)) for seed in (1, 2, 1))]
    together = ask.model(batch, mode='predict')
    assert together == [ask.model([sample], mode='predict')[0] for sample in batch]
    assert together[1] == together[3] != together[2]


def test_log_probabilities_are_transformers_own_whole_and_streamed(ask, url):
    expected = torch.cat(generate(ask, do_sample=False).logits).log_softmax(-1).topk(3)
    options = dict(logprobs=True, top_logprobs=3)
    tokens = chat(url, user('Why?', A), **options).choices[0].logprobs.content
    for token, log_probs, ids in zip(tokens, *expected, strict=True):
        assert [top.logprob for top in token.top_logprobs] == pytest.approx(log_probs, abs=1e-4)
        assert [top.token for top in token.top_logprobs] == [
            ask.model.llm.tokenizer.decode(i) for i in ids
        ]
        assert (token.token, token.logprob) == (
            token.top_logprobs[0].token,
            token.top_logprobs[0].logprob,
        )
        assert token.bytes == (None if token.token == '\ufffd' else list(token.token.encode()))
    chunks = chat(url, user('Why?', A), stream=True, **options)
    assert [token for chunk in chunks for token in chunk.choices[0].logprobs.content] == tokens
    assert chat(url, user('Why?', A)).choices[0].logprobs is None


def test_log_probabilities_are_refused_if_an_llm_tells_none(ask, url, monkeypatch):
    progress = Progress('Go', 1, 1, False)
    monkeypatch.setattr(ask.model.llm, 'generate', lambda *_, listener: listener(0, progress))
    with pytest.raises(openai.BadRequestError, match='tells none'):
        chat(url, user('Go?'), logprobs=True)


def test_a_choice_is_the_likeliest_and_comes_with_the_others_probabilities(ask, url):
    (expected,) = ask(A, 'Why?', choices=CHOICES)
    options = dict(logprobs=True, top_logprobs=5, max_tokens=1, stop='.', extra_body=CHOOSING)
    reply = chat(url, user('Why?', A), **options)
    (token,) = reply.choices[0].logprobs.content
    assert text_of(reply) == token.token == expected['answer']
    shares = {top.token: math.exp(top.logprob) for top in token.top_logprobs}
    assert shares == pytest.approx(expected['probabilities'])
    assert reply.choices[0].finish_reason == 'stop'
    listed = ''.join(f'- {choice.rstrip(".")}.\n' for choice in CHOICES)
    spelt_out = chat(url, user(f'Possible answers:\n{listed}Why?', A))
    assert reply.usage.prompt_tokens == spelt_out.usage.prompt_tokens
    first, *_ = chat(url, user('Why?', A), stream=True, **options)
    assert first.choices[0].delta.content == expected['answer']


def test_a_temperature_draws_among_the_choices(ask, monkeypatch):
    scores = [math.log(share) for share in (0.64, 0.32, 0.04)]
    monkeypatch.setattr(ask.model.llm, 'score_choices', lambda samples, _: [scores] * len(samples))
    batch = [Sample('?', choices=CHOICES, sampling=Sampling(top_p=0.9, seed=n)) for n in range(600)]
    counts = Counter(each.answer for each in ask.model(batch, mode='predict'))
    assert counts == {'Yes.': pytest.approx(400, abs=40), 'No.': pytest.approx(200, abs=40)}


def video_part(content):
    url = f'data:video/mp4;base64,{base64.b64encode(content).decode()}'
    return {'type': 'video_url', 'video_url': {'url': url}}


@pytest.mark.parametrize('name', ['a.mp4', 'a.mkv', 'a.ts', 'a.gif'])
def test_a_video_gives_the_frames_that_its_file_would(tmp_path, name):
    ask, path = tiny_inferencer(frame_label='{camera} {time:.1f}'), write_video(tmp_path / name, 30)
    (expected,) = ask(path, 'Why?', cameras=['front'])
    with serving(ask) as url:
        options = dict(logprobs=True, extra_body={'cameras': ['front']})
        reply = chat(url, user('Why?', video_part(path.read_bytes())), **options)
    log_prob = sum(token.logprob for token in reply.choices[0].logprobs.content)
    assert (text_of(reply), log_prob) == (expected['answer'], pytest.approx(expected['log_prob']))


def test_a_video_past_a_limit_or_that_names_a_file_is_refused(url, tmp_path, monkeypatch):
    good, long = (write_video(tmp_path / f'{n}.mp4', n).read_bytes() for n in (50, 51))
    monkeypatch.chdir(tmp_path)
    assert chat(url, user('Why?', video_part(good), A, video_part(good))).choices
    for parts, options, message in [
        ([video_part(good), video_part(long)], {}, 'video 2: it holds over 50 frames'),
        ([video_part(good)] * 3, {}, '15 images, and the limit is 11'),
        (
            [A.repeat(16, 0).repeat(16, 1)[:, :-1], A.repeat(2, 0).repeat(2, 1), video_part(good)],
            {},
            'video 1: a frame has',
        ),
        ([video_part(good[: len(good) // 2])], {}, 'video 1: it is cut off'),
        ([video_part(b'words')], {}, 'video 1: it is damaged, or no video'),
        ([video_part(b"ffconcat version 1.0\nfile '50.mp4'\n")], {}, 'video 1: it is none of mp4'),
        ([{'type': 'video_url', 'video_url': {'url': '50.mp4'}}], {}, 'no URL or path is opened'),
        ([video_part(good)], {'times': [0]}, 'a video has its own'),
    ]:
        with pytest.raises(openai.BadRequestError, match=message):
            chat(url, user('Why?', *parts), extra_body=options)


def test_the_page_has_the_apis_formats_and_limits(ask, tmp_path):
    pytest.importorskip('gradio')
    from hopmm.serving.page.explainer import Explainer

    limits = Limits(max_video_frames=50)
    page = Explainer(ask, Batcher(ask.model, limits), RequestReader(ask.model, limits))
    good = write_video(tmp_path / 'good.mp4', 50)

    def explain(path, *typed, **more):
        return asyncio.run(page.explain([(path.name, path)], 'Why?', *typed, **more))

    assert explain(good).answer == ask(good, 'Why?')[0]['answer']
    with pytest.raises(UserError, match='the limit is 100000'):
        explain(good, history=[('a' * 60_000, 'b')] * 2)
    (tmp_path / 'list.mp4').write_text("ffconcat version 1.0\nfile 'good.mp4'\n")
    for path, fields, message in [
        (write_video(tmp_path / 'long.mp4', 51), '', 'video long.mp4: it holds over 50 frames'),
        (write_video(tmp_path / 'a.flv', 5, 'flv'), '', 'video a.flv: it is none of mp4'),
        (tmp_path / 'list.mp4', '', 'video list.mp4: it is none of mp4'),
        (good, 'a=' + 'b' * 100_000, '"fields" is too long'),
    ]:
        with pytest.raises(ApiError, match=message):
            explain(path, fields)


@pytest.mark.parametrize(
    ('options', 'message'),
    [
        (dict(temperature=2.1), 'temperature: Input should be less'),
        (dict(top_p=-1), 'top_p'),
        (dict(seed=2**64), 'seed'),
        (dict(top_logprobs=2), 'needs logprobs=true'),
        (dict(logprobs=True, top_logprobs=21), 'top_logprobs'),
        (dict(structured_outputs={'regex': 'a'}), 'structured_outputs.regex: this server does not'),
        (dict(structured_outputs={'choice': ['Yes.']}), 'at least 2'),
        (dict(structured_outputs={'choice': ['Yes.', 'Yes.']}), 'twice'),
        (dict(structured_outputs={'choice': ['a' * 3000, 'b' * 3000]}), '4000 characters'),
        (dict(guided_choice=CHOICES), 'guided_choice: this server does not'),
    ],
)
def test_a_bad_option_is_named(url, options, message):
    with pytest.raises(openai.BadRequestError, match=message):
        chat(url, user('Go?'), extra_body=options)


def test_metrics_count_requests_and_tokens_behind_the_key(ask):
    with serving(ask, api_key='secret') as url:
        usage = chat(url, user('Why?', A), key='secret').usage
        list(chat(url, user('Why?', A), key='secret', stream=True))
        for key in ('secret', 'wrong'):
            with pytest.raises(openai.APIStatusError):
                chat(url, user(' '), key=key)
        wait_until(lambda: requests_at(url) == 0)
        with pytest.raises(OSError, match='401'):
            urlopen(f'{url}/metrics')
        with urlopen(
            Request(f'{url}/metrics', headers={'Authorization': 'Bearer secret'})
        ) as reply:
            families = list(text_string_to_metric_families(reply.read().decode()))
    values = {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}
    assert [values['hopmm_requests_total', status] for status in ('200', '400', '401')] == [2, 1, 1]
    assert values['hopmm_prompt_tokens_total',] == 2 * usage.prompt_tokens
    assert values['hopmm_completion_tokens_total',] == 2 * usage.completion_tokens
    assert (
        values['hopmm_request_seconds_count',] == 2 and values['hopmm_requests_in_progress',] == 0
    )
    assert (
        0 < values['hopmm_time_to_first_token_seconds_sum',] < values['hopmm_request_seconds_sum',]
    )
