"""That the contests run and are fair. How fast is for the benchmark itself to say."""

import gc
import weakref
from collections import Counter
from dataclasses import replace
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
from transformers import GenerationMixin

import benchmark_label
from benchmarking import answering, training
from benchmarking.setting import Setting
from benchmarking.timing import Timings, report
from hopmm.config.loading import load_config
from hopmm.models.llms.generation import PartialAnswer
from hopmm.models.tiny import shrink
from tests.helpers import needs_base

needs_xtuner = pytest.mark.skipif(not find_spec('xtuner'), reason='needs xtuner')


def tiny_config(name, precision='fp32'):
    cfg = load_config(name, {'precision': precision})
    cfg.model = shrink(cfg.model)
    return cfg


@pytest.fixture
def setting():
    cfg = tiny_config('hop-a_llava-1.5-7b_lingoqa')
    return Setting(cfg, random=True, questions=2, tokens=3, batch_size=2, rounds=1)


def test_both_sides_generate_as_many_tokens_on_clips_that_are_new(setting, monkeypatch):
    theirs, ours = [], Counter()
    generate, add = GenerationMixin.generate, PartialAnswer.add

    def generate_and_count(model, input_ids, **options):
        sequences = generate(model, input_ids=input_ids, **options)
        theirs.extend(len(row) - input_ids.shape[1] for row in sequences)
        return sequences

    def add_and_count(answer, *token):
        ours[answer] += 1
        return add(answer, *token)

    monkeypatch.setattr(GenerationMixin, 'generate', generate_and_count)
    monkeypatch.setattr(PartialAnswer, 'add', add_and_count)
    results = answering.against_transformers(setting, 'DropPadding')
    assert set(theirs) == {setting.tokens}
    assert list(ours.values()) == 2 * theirs  # hopmm runs with and without the reducer
    for each in results.values():
        assert len(each.seconds) == 1 and each.stage('encoder') and each.stage('decoding')
    assert '1.00x' in report(results).splitlines()[1]


def test_each_way_of_labelling_is_timed_in_each_round(setting, tmp_path):
    video = benchmark_label.write_video(tmp_path / 'a.mp4', 6, (80, 40), rate=5)
    seconds = benchmark_label.seconds_a_window(setting, video)
    assert [len(each) for each in seconds.values()] == [setting.rounds] * 3


def test_the_papers_table_holds_one_llm_at_a_time(setting, monkeypatch):
    weights, build = [], Setting.build

    def build_alone(own, llm_of):
        assert llm_of is not None or all(weight() is None for weight in weights)
        model = build(own, llm_of)
        weights.extend(map(weakref.ref, model.parameters()))
        return model

    monkeypatch.setattr(answering, 'load_config', lambda name: tiny_config(name, 'bf16'))
    monkeypatch.setattr(Setting, 'build', build_alone)
    gc.disable()
    try:
        results = answering.the_papers_table(setting)
    finally:
        gc.enable()
    assert [each.stage('decoding') > 0 for each in results.values()] == [True] * 6


def test_a_stage_that_calls_itself_counts_once():
    def backward(depth):
        clock.seconds += 1
        if depth:
            clock.backward(depth - 1)

    clock = SimpleNamespace(seconds=0, backward=backward)
    timings = Timings(clock=lambda: clock.seconds)
    with timings.watching({'backward': [(clock, 'backward')]}):
        clock.backward(2)
        clock.backward(0)
    assert timings.stages == [{'backward': 4}]


@pytest.mark.slow
@pytest.mark.parametrize(
    'peer', ['Trainer', pytest.param('xtuner', marks=[needs_xtuner, pytest.mark.xtuner])]
)
def test_both_sides_make_as_many_steps(setting, peer):
    results = training.against_a_trainer(setting, peer)
    assert [(len(each.seconds), each.stage('backward') > 0) for each in results.values()] == [
        (1, True)
    ] * 2


@needs_base
def test_a_recipe_without_a_peer_trains_alone(setting):
    lora = replace(setting, cfg=tiny_config('hop_custom'))
    lora.cfg.model.processor, lora.loader_workers = (
        dict(size=dict(shortest_edge=1024, longest_edge=16384)),
        0,
    )
    (timings,) = training.against_a_trainer(lora, 'none').values()
    assert len(timings.seconds) == 1 and timings.stage('backward') > 0
