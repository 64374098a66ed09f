"""Contests in answering. The contestants take turns, so that a drifting machine slows all alike."""

import gc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from hopmm.benchmark.peers import Peer
from hopmm.benchmark.setting import Setting, stages_of
from hopmm.benchmark.timing import Stages, Timings
from hopmm.config.loading import load_config
from hopmm.models.llms.awq import quantize_layers
from hopmm.structures import Sample

_Contestant = tuple[Callable[[Sequence[Sample]], object], Stages, torch.nn.Module]
_PAPER = {
    'LLaVA-1.5, Vicuna-7B (the paper: 631 ms)': 'llava-1.5-7b_lingoqa',
    'HoP, Vicuna-7B (956)': 'hop_llava-1.5-7b_lingoqa',
    'Efficient HoP, Vicuna-7B (661)': 'efficient-hop_llava-1.5-7b_lingoqa',
    'Efficient HoP, Qwen2-0.5B (302)': 'efficient-hop_qwen2-0.5b_lingoqa',
    'Efficient HoP, Qwen2.5-3B (504)': 'efficient-hop_qwen2.5-3b_lingoqa',
}


def against_transformers(setting: Setting, reducer: str | None = None) -> dict[str, Timings]:
    model = setting.build()
    peer = Peer(setting, model, setting.dtype)
    peer.model.eval()

    def generate(samples: Sequence[Sample]) -> None:
        inputs = {key: value.to(setting.device) for key, value in peer.inputs(samples).items()}
        inputs['pixel_values'] = inputs['pixel_values'].to(setting.dtype)
        length = dict(min_new_tokens=setting.tokens, max_new_tokens=setting.tokens)
        peer.model.generate(**inputs, **length, do_sample=False, pad_token_id=0)

    contestants = {
        'transformers, no hints': (generate, peer.stages, peer.model),
        'hopmm': _hopmm(setting, model),
    }
    if reducer:
        reduced = setting.build(llm_of=model, reducer={'type': reducer})
        contestants[f'hopmm, {reducer}'] = _hopmm(setting, reduced)
    return _race(setting, contestants)


def against_unquantized(setting: Setting) -> dict[str, Timings]:
    """Rounded without AWQ's search, which changes the weights and not the speed."""
    whole, small = setting.build(), setting.build()
    quantize_layers(small.llm, 64, None)
    models = {setting.precision: whole, '4-bit': small}
    return _race(setting, {name: _hopmm(setting, model) for name, model in models.items()})


def the_papers_table(setting: Setting) -> dict[str, Timings]:
    """One LLM at a time, with one question, no cache and no reducer."""
    results: dict[str, Timings] = {}
    last: Any = None
    for label, name in _PAPER.items():
        own = replace(setting, cfg=load_config(name), random=True, questions=1)
        last = last if 'Vicuna' in label else None
        gc.collect()  # `recompute` ties each layer into a cycle, and two LLMs may not fit
        last = own.build(llm_of=last)
        last.feature_cache = None
        results |= _race(own, {label: _hopmm(own, last)})
    quantize_layers(last.llm, 64, None)
    return results | _race(own, {'Efficient HoP, Qwen2.5-3B, 4-bit (281)': _hopmm(own, last)})


def _hopmm(setting: Setting, model: Any) -> _Contestant:
    model.llm.prompts.stop_ids = set()  # so that every answer has as many tokens
    return partial(model, mode='predict', max_new_tokens=setting.tokens), stages_of(model), model


@torch.no_grad()
def _race(setting: Setting, contestants: Mapping[str, _Contestant]) -> dict[str, Timings]:
    results = {
        name: Timings(
            setting.device,
            setting.batch_size,
            weights=sum(x.nbytes for x in (*model.parameters(), *model.buffers())),
        )
        for name, (_, _, model) in contestants.items()
    }
    for number in range(setting.rounds + 1):
        for name, (answer, stages, _) in contestants.items():
            samples = setting.clip(number)
            with results[name].watching(stages):
                results[name].begin()
                for start in range(0, len(samples), setting.batch_size):
                    answer(samples[start : start + setting.batch_size])
                results[name].end()
    return results
