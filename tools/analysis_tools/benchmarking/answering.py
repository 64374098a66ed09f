"""Inference benchmarks. The contestants take turns, so that machine drift affects all alike."""

import gc
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import count
from typing import Any

import torch
import transformers

from benchmarking.peers import Peer
from benchmarking.setting import Setting, visual_stages
from benchmarking.timing import Stages, Timings
from hopmm.config.loading import load_config
from hopmm.models.llms.awq import quantize_layers
from hopmm.models.runtime.compiling import compile_options
from hopmm.structures import Sample
from hopmm.utils.compat.transformers_building import install_output_hooks

_Contestant = tuple[Callable[[Sequence[Sample], Timings], object], Stages, torch.nn.Module]
"""(answer function, stages, model). The stage `decoding` is all after the first token's logits.

The decoding step has no timer, which would break a compiled graph and sync the GPU at each step.
"""
_PAPER = {
    'LLaVA-1.5, Vicuna-7B (the paper: 631 ms)': 'llava-1.5-7b_lingoqa',
    'HoP, Vicuna-7B (956)': 'hop_llava-1.5-7b_lingoqa',
    'Efficient HoP, Vicuna-7B (661)': 'efficient-hop_llava-1.5-7b_lingoqa',
    'Efficient HoP, Qwen2-0.5B (302)': 'efficient-hop_qwen2-0.5b_lingoqa',
    'Efficient HoP, Qwen2.5-3B (504)': 'efficient-hop_qwen2.5-3b_lingoqa',
}


def against_transformers(setting: Setting, reducer: str | None = None) -> dict[str, Timings]:
    setting.check_for_a_peer()
    model = setting.build()
    contestants = {
        'transformers, no hints': _transformers(setting, model),
        'hopmm': _hopmm(setting, model),
    }
    if reducer:
        reduced = setting.build(llm_of=model, reducer={'type': reducer})
        contestants[f'hopmm, {reducer}'] = _hopmm(setting, reduced)
    return _race(setting, contestants)


def against_unquantized(setting: Setting) -> dict[str, Timings]:
    """Compares with 4-bit weights. AWQ's search is skipped, as it does not affect the speed."""
    whole, small = setting.build(), setting.build()
    quantize_layers(small.llm, 64, None)
    models = {setting.precision: whole, '4-bit': small}
    return _race(setting, {name: _hopmm(setting, model) for name, model in models.items()})


def the_papers_table(setting: Setting) -> dict[str, Timings]:
    """Times the paper's models one LLM at a time, with one question, no cache and no reducer."""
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


def _transformers(setting: Setting, like: Any) -> _Contestant:
    peer = Peer(setting, like, setting.dtype)
    options: dict[str, Any] = dict(min_new_tokens=setting.tokens)
    if (compiling := compile_options(setting.cfg.get('compile'))) is not None:
        install_output_hooks(peer.tower)
        peer.tower.forward = torch.compile(peer.tower.forward, **compiling)
        graphs = {} if setting.device.type == 'cuda' else {'mode': 'default'}
        config = transformers.CompileConfig(**{**graphs, **compiling})
        config._compile_all_devices = True  # or it compiles on a GPU only
        options.update(cache_implementation='static', compile_config=config)

    def generate(samples: Sequence[Sample], timings: Timings) -> None:
        steps = count()

        def end_the_prefill(ids: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
            if next(steps) == 0:
                timings.lap('prefill')
            return logits

        watchers = transformers.LogitsProcessorList([end_the_prefill])
        peer.generate(samples, **options, logits_processor=watchers)

    return generate, peer.visual_stages, peer.model


def _hopmm(setting: Setting, model: Any) -> _Contestant:
    model.llm.prompts.stop_ids = set()  # so that every answer has as many tokens

    def answer(samples: Sequence[Sample], timings: Timings) -> None:
        with ThreadPoolExecutor() as threads:  # as in the inferencer
            batch = model.preparer()(samples, map=threads.map)
        timings.lap('images')
        model(batch, mode='predict', max_new_tokens=setting.tokens)

    return answer, {**visual_stages(model), 'prefill': [(model.llm, 'prefill')]}, model


@torch.no_grad()
def _race(setting: Setting, contestants: Mapping[str, _Contestant]) -> dict[str, Timings]:
    results = {
        name: Timings(weights=sum(x.nbytes for x in (*model.parameters(), *model.buffers())))
        for name, (_, _, model) in contestants.items()
    }
    for number in range(setting.rounds + 1):
        for name, (answer, stages, _) in contestants.items():
            samples = setting.clip(number)
            with results[name].watching(stages):
                for start in range(0, len(samples), setting.batch_size):
                    answer(samples[start : start + setting.batch_size], results[name])
                    results[name].lap('decoding')
                results[name].end()
    return results
