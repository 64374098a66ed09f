import copy
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._dynamo.testing import CompileCounter
from torch._dynamo.utils import counters
from torch._inductor import list_mode_options
from torch.testing import assert_close

from hopmm import UserError
from hopmm.config.loading import load_config
from hopmm.errors import HopmmWarning
from hopmm.models.llms import LLM, DecodingState
from hopmm.models.runtime import build_model
from hopmm.models.runtime.compiling import without_cuda_graphs
from hopmm.models.tiny import shrink
from hopmm.structures import Sample
from tests.helpers import (
    HAS_QWEN3_VL,
    PAPER_PARTS,
    SMALL_PARTS,
    build,
    frame,
    mixed_batch,
    tiny_model,
)

BASELINE = dict(SMALL_PARTS, hints=None, fusion=None)
needs_static_cache = pytest.mark.skipif(not HAS_QWEN3_VL, reason='needs transformers 5')


def two_clips():
    """In no order, and with a sample that shares nothing."""
    first, second = [frame(1), frame(2)], [frame(3)]
    return [
        Sample('Go?', first),
        Sample('Is the light red?', second),
        Sample('Is it safe to turn?', first),
        Sample('What is a kerb?'),
        Sample('Why?', first),
        Sample('Who?', second),
    ]


@pytest.fixture(scope='module')
def model():
    return tiny_model(BASELINE)


@pytest.fixture(autouse=True)
def no_compiled_code():
    torch.compiler.reset()
    counters.clear()


def without_a_cache(model, sample, tokens):
    """The next token's logits, from transformers' own pass over the whole sequence."""
    lm, prompt = model.llm.lm.model, model([sample], mode='embed')['inputs_embeds']
    answer = lm.get_input_embeddings()(torch.tensor([tokens], dtype=torch.long))
    return lm(inputs_embeds=torch.cat([prompt, answer], dim=1)).logits[0, -1]


@torch.no_grad()
def check_steps(model, samples, lengths):
    """Feeds each sample as many made-up tokens as `lengths` says, and returns the state."""
    logits, state = model.llm.prefill(samples, model.embed_frames(samples), max(lengths))
    present = list(range(len(samples)))
    for count in range(max(lengths) + 1):
        answers = [[10 * index + n for n in range(count)] for index in present]
        expected = map(without_a_cache, [model] * 9, [samples[i] for i in present], answers)
        assert_close(logits, torch.stack(list(expected)), atol=1e-4, rtol=1e-4)
        if keep := [row for row, index in enumerate(present) if lengths[index] > count]:
            given = None if len(keep) == len(present) else keep
            present = [present[row] for row in keep]
            logits = model.llm.step(state, 10 * torch.tensor(present) + count, given)
    return state


@pytest.mark.parametrize('batch', [mixed_batch, two_clips])
@settings(max_examples=8)
@given(lengths=st.lists(st.integers(0, 4), min_size=6, max_size=6))
def test_steps_give_the_whole_sequences_logits_whoever_leaves_when(model, batch, lengths):
    samples = batch()
    check_steps(model, samples, [n + 1 for n in lengths[: len(samples)]])


@pytest.mark.parametrize(('batch', 'rows'), [(mixed_batch, [4, 4, 1]), (two_clips, [3, 3, 1])])
def test_finished_answers_leave_the_batch(model, batch, rows):
    seen = []
    with model.llm.lm.register_forward_pre_hook(
        lambda _, __, kwargs: seen.append(len(kwargs['inputs_embeds'])), with_kwargs=True
    ):
        answers = model(
            batch(),
            mode='predict',
            max_new_tokens=3,
            listener=lambda index, progress: index == 2 or progress.answer_tokens < 2,
        )
    assert seen[-3:] == rows
    (alone,) = model(batch()[2:3], mode='predict', max_new_tokens=3)
    assert (answers[2], answers[2].log_prob) == (alone, pytest.approx(alone.log_prob, abs=1e-4))


@pytest.mark.parametrize('lengths', [[1, 3, 2, 3], [3, 1, 1, 2]])
def test_rows_idle_in_a_cache_that_cannot_drop_them(model, lengths, monkeypatch):
    monkeypatch.setattr('hopmm.models.llms.kv_cache.can_select_rows', lambda _: False)
    assert check_steps(model, mixed_batch(), lengths).positions.shape == (4,)


def test_a_step_beyond_the_room_is_refused(model):
    state = check_steps(model, two_clips(), [1] * 6)
    with pytest.raises(ValueError, match='larger max_new_tokens'):
        model.llm.step(state, torch.zeros(6, dtype=torch.long))


class Countdown(LLM):
    """Another engine: it counts down from the question's length."""

    def is_stop_token(self, token):
        return token == 0

    def prefill(self, samples, visual, max_new_tokens):
        starts = [len(sample.question) for sample in samples]
        return torch.eye(9)[starts], DecodingState(starts)

    def step(self, state, tokens, keep=None):
        return torch.eye(9)[tokens - 1]

    def detokenize(self, ids):
        return ''.join(map(str, ids))


def test_prefill_and_step_are_all_that_generating_needs():
    answers = Countdown().generate([Sample('Go'), Sample('Is it?'), Sample('Why')], None, 5)
    expected = [('21', 'stop'), ('65432', 'length'), ('321', 'stop')]
    assert [(each.answer, each.finish_reason) for each in answers] == expected


def compiled(parts, **options):
    backend = CompileCounter()
    return build(shrink(parts), compile=dict(backend=backend), **options), backend


@needs_static_cache
@pytest.mark.parametrize('batch', [mixed_batch, two_clips])
@pytest.mark.parametrize('base', ['smolvlm-256m_camvid', 'qwen3-vl-2b_lingoqa'])
def test_32_tokens_are_one_graph_that_is_compiled_once(base, batch):
    parts = load_config(base).to_dict()['model']
    (model, backend), eager = compiled(parts), build(shrink(parts))
    with torch.compiler.set_stance('force_eager'):
        model(batch(), mode='embed')  # the tower's features are now cached

    def answer(model):
        model.llm.prompts.stop_ids = set()
        return model(batch(), 'predict', 32, listener=lambda i, p: i != 1 or p.answer_tokens < 9)

    expected = answer(eager)
    for _ in ('a new static cache', 'the same again'):
        answers = answer(model)
        assert answers == expected
        assert [a.log_prob for a in answers] == pytest.approx([e.log_prob for e in expected], 1e-4)
    assert backend.frame_count == 1 and not counters['graph_break']


@needs_static_cache
def test_compiled_steps_are_exact_for_two_states_at_once_and_for_a_copy():
    model, _ = compiled(BASELINE)
    held = check_steps(model, two_clips(), [1, 3, 2, 1, 3, 2])
    assert check_steps(model, two_clips(), [1, 3, 2, 1, 3, 2]).cache is not held.cache
    with torch.inference_mode():
        check_steps(model, mixed_batch(), [1] * 4)
    check_steps(model, mixed_batch(), [1] * 4)
    twin = copy.deepcopy(model)
    torch.nn.init.normal_(twin.llm.lm.model.get_output_embeddings().weight)
    check_steps(twin, mixed_batch(), [2, 1, 1, 2])


@needs_static_cache
def test_a_few_batch_shapes_keep_their_static_caches(monkeypatch):
    model, _ = compiled(BASELINE)

    def cache_for(rows):
        samples = [Sample(f'{n}?') for n in range(rows)]
        return model.llm.prefill(samples, model.embed_frames(samples), 4)[1].cache

    first = {rows: cache_for(rows) for rows in (1, 2, 3, 4)}
    assert all(cache_for(rows) is first[rows] for rows in (3, 1, 4, 2))
    cache_for(5)
    assert cache_for(1) is first[1] and cache_for(3) is not first[3]
    monkeypatch.setattr('hopmm.models.llms.kv_cache._IDLE_BYTES', 1)
    assert cache_for(2) is not cache_for(1) is not first[1]


@pytest.mark.parametrize('mode', ['default', 'reduce-overhead', 'max-autotune'])
def test_no_mode_gives_a_tower_cuda_graphs(mode):
    asked, given = map(list_mode_options, (mode, without_cuda_graphs({'mode': mode})['mode']))
    assert given == {key: value for key, value in asked.items() if key != 'triton.cudagraphs'}
    assert not without_cuda_graphs({'options': asked})['options'].get('triton.cudagraphs')


@pytest.mark.skipif(not torch.cuda.is_available(), reason='needs a GPU')
def test_a_tower_compiled_for_speed_takes_more_frames_than_one_call():
    samples, tokens = [Sample('Go?', [frame(n) for n in range(26)])], []
    for setting in (False, dict(mode='reduce-overhead')):
        torch.manual_seed(0)
        model = build_model(shrink(BASELINE), 'cuda', 'fp32', compile=setting).eval()
        tokens.append(model.compute_tokens(samples)[0].values)
    assert_close(*tokens, atol=1e-2, rtol=1e-2)


@needs_static_cache
@pytest.mark.parametrize('parts', [PAPER_PARTS, SMALL_PARTS])
def test_each_frozen_tower_is_one_graph(parts):
    parts = dict(parts, hints=dict(affinity=parts['hints']['affinity']))
    (model, backend), eager = compiled(parts), build(shrink(parts))
    for seed in range(3):
        samples = [Sample('Go?', [frame(seed), frame(seed + 9, 64, 40)], ['No.'])]
        for ours, theirs in zip(*(m.compute_tokens(samples) for m in (model, eager)), strict=True):
            ours, theirs = (x['affinity'] if isinstance(x, dict) else x for x in (ours, theirs))
            assert_close(ours.values, theirs.values)
    assert backend.frame_count == 2 and not counters['graph_break']
    assert model.state_dict().keys() == eager.state_dict().keys()


@needs_static_cache
def test_a_tower_is_not_compiled_again_for_each_number_of_frames(monkeypatch):
    monkeypatch.setattr('hopmm.models.token_source.frames_at_once', lambda _: 8)  # as on a GPU
    model, backend = compiled(BASELINE)
    for count in (2, 3, 5):
        model.compute_tokens([Sample('Go?', [frame(10 * count + n) for n in range(count)])])
    assert backend.frame_count == 1


def test_an_llm_without_a_fixed_step_says_so_and_still_answers():
    cfg = shrink(BASELINE)
    other = dict(model_type='mistral', num_key_value_heads=1)
    cfg['llm']['architecture'] = {**cfg['llm']['architecture'], **other}
    with pytest.warns(HopmmWarning, match='decodes eagerly'):
        model = build(cfg, compile=dict(backend='eager'))
    samples = [replace(sample, frames=[]) for sample in two_clips()]
    assert model(samples, mode='predict') == build(cfg)(samples, mode='predict')


@pytest.mark.parametrize(
    ('setting', 'message'), [('yes', 'compile must be True'), (dict(mod='x'), r'compile\.mod: ')]
)
def test_a_bad_compile_setting_is_named(setting, message):
    with pytest.raises(UserError, match=message):
        build(shrink(BASELINE), compile=setting)


@needs_static_cache
@pytest.mark.slow
@pytest.mark.parametrize(
    'device',
    [
        'cpu',
        pytest.param(
            'cuda', marks=pytest.mark.skipif(not torch.cuda.is_available(), reason='needs a GPU')
        ),
    ],
)
def test_the_real_compiler_gives_the_eager_answers(device):
    answers = []
    for setting in (False, True):
        torch.manual_seed(0)
        model = build_model(shrink(BASELINE), device, 'fp32', compile=setting).eval()
        answers.append([model(two_clips(), 'predict', 8) for _ in range(3)][-1])
    assert answers[0] == answers[1]
    assert [a.log_prob for a in answers[0]] == pytest.approx([a.log_prob for a in answers[1]], 1e-2)
