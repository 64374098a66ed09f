"""Plugins that override a renamed method of an LLM, under its old name or its new one."""

import pytest
import torch
from torch.testing import assert_close

from hopmm.models.llms import HFCausalLM, Qwen3VLLM
from hopmm.models.tiny import shrink
from hopmm.moved import RENAMED_LLM_METHODS
from tests.helpers import SMALL_PARTS, build, mixed_batch


def model_with(llm_class, **options):
    cfg = shrink(dict(SMALL_PARTS, hints=None, fusion=None))
    cfg['llm']['type'] = llm_class
    return build(cfg, **options)


def overriding(name, change, *bases):
    """A class whose method `name` calls `super()` by that name, and changes the result."""

    def method(self, *args):
        return change(getattr(super(plugin, self), name)(*args))

    plugin = type('Plugin', bases, {name: method})
    return plugin


def as_subclass(name, change):
    return overriding(name, change, HFCausalLM)


def as_mixin(name, change):
    return type('Mixed', (overriding(name, change), HFCausalLM), {})


def as_grandparent(name, change):
    return type('Child', (as_subclass(name, change),), {})


def either_name(old):
    return pytest.mark.parametrize('name', [old, RENAMED_LLM_METHODS[old]])


every_plugin = pytest.mark.parametrize('plugin', [as_subclass, as_mixin, as_grandparent])


@every_plugin
@either_name('place')
@torch.no_grad()
def test_a_plugins_position_ids_reach_the_lm(plugin, name):
    model = model_with(plugin(name, lambda result: (2 * result[0], result[1])))
    plain, samples, seen = model_with(HFCausalLM), mixed_batch()[:1], []
    for each in (plain, model):
        each.llm.lm.register_forward_pre_hook(
            lambda _, __, inputs: seen.append(inputs), with_kwargs=True
        )
    for mode in ('loss', 'predict'):
        plain(samples, mode=mode)
        expected = seen[0]
        seen.clear()
        model(samples, mode=mode)
        assert_close(seen[0]['position_ids'], 2 * expected['position_ids'])
        # Without a mask, transformers would take each jump in the ids for a new sequence.
        assert expected['attention_mask'] is None and seen[0]['attention_mask'] is not None
        seen.clear()


@every_plugin
@either_name('hold_in')
def test_building_in_bf16_runs_a_plugins_cast(plugin, name):
    calls = []
    model = model_with(plugin(name, calls.append), precision='bf16', for_training=False)
    assert len(calls) == 1 and model.llm.lm.model.dtype == torch.bfloat16


@every_plugin
@either_name('spell')
def test_a_plugin_decodes_prompts_under_both_names(plugin, name):
    llm = model_with(plugin(name, str.upper)).llm
    ids = llm.encode(mixed_batch()[0], with_answer=False).ids
    assert llm.decode_prompt(ids) == llm.spell(ids)
    assert '<FRAME>' in llm.decode_prompt(ids) and 'IS IT SAFE TO GO?' in llm.decode_prompt(ids)


def test_overrides_under_different_names_each_run_once_in_order():
    def adding(letter, name, *bases):
        return overriding(name, lambda text: text + letter, *bases)

    parents = adding('b', 'spell', HFCausalLM), adding('a', 'decode_prompt', HFCausalLM)
    mixins = adding('d', 'spell'), adding('c', 'decode_prompt')
    llm = model_with(adding('e', 'decode_prompt', *mixins, *parents)).llm
    assert llm.decode_prompt([]) == llm.spell([]) == 'abcde'


def test_the_old_name_gives_a_built_in_override():
    assert Qwen3VLLM.place is Qwen3VLLM.compute_position_ids is not HFCausalLM.place
