"""The meta device has no values, so it shows each place where a GPU would make the host wait."""

import traceback
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from hopmm.models import Hint
from hopmm.structures import Sample, Tokens
from hopmm.structures.tokens import derive, host_copy, mirrored
from tests.apis.test_export import QWEN3_VL_PARTS
from tests.helpers import (
    PAPER_PARTS,
    SMALL_PARTS,
    frame,
    mixed_batch,
    needs_qwen3_vl,
    tiny_model,
)

aten = torch.ops.aten
META = torch.device('meta')


@pytest.fixture(autouse=True)
def autocast_on_meta(monkeypatch):
    """It has none of its own, and borrows the CPU's."""
    is_enabled, autocast = torch.is_autocast_enabled, torch.autocast
    monkeypatch.setattr(torch, 'is_autocast_enabled', lambda *_: is_enabled('cpu'))
    monkeypatch.setattr(torch, 'autocast', lambda *_, enabled, **__: autocast('cpu', None, enabled))


class DeviceReads(TorchDispatchMode):
    """Answers each read with ones, and notes the innermost package that made it.

    A selection by mask is a read too. It raises on the meta device, and so fails the test.
    """

    def __init__(self):
        super().__init__()
        self.readers = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        is_copy = func is aten._to_copy.default and kwargs.get('device') == torch.device('cpu')
        if (is_copy or func is aten._local_scalar_dense.default) and args[0].is_meta:
            if not kwargs.get('non_blocking'):
                files = [Path(call.filename).parts for call in traceback.extract_stack()[:-1]]
                own = [p for p in files if {'hopmm', 'transformers', 'torchvision'} & set(p)]
                self.readers.append('/'.join(own[-1][-3:]))
            ones = torch.ones(args[0].shape, dtype=args[0].dtype)
            return ones if is_copy else ones.item()
        return func(*args, **kwargs)

    @property
    def by_hopmm(self):
        """torchvision's count too, since hopmm chose to call it."""
        return [reader for reader in self.readers if 'transformers' not in reader]


def reads_of_a_pass(model, samples):
    """With the frozen features at hand, since teachers of other packages do not run on meta."""
    model(samples)
    model.to(META).train()
    with DeviceReads() as reads:
        model(samples, mode='loss')['loss'].backward()
    return reads.by_hopmm


def one_clip():
    return [Sample(q, [frame(1), frame(2)], ['No.']) for q in ('Go?', 'Is it raining?')]


@pytest.mark.parametrize(
    ('changes', 'samples'),
    [
        ({}, mixed_batch),
        (dict(hints=None, fusion=None), one_clip),  # packed
        (dict(fusion=dict(type='Concatenation')), mixed_batch),
        (dict(reducer=dict(type='DropPadding')), mixed_batch),
    ],
)
def test_a_training_pass_of_the_papers_model_never_reads_the_device(changes, samples):
    assert reads_of_a_pass(tiny_model(PAPER_PARTS, **changes), samples()) == []


@pytest.mark.parametrize('parts', [PAPER_PARTS, SMALL_PARTS])
def test_new_frames_are_encoded_without_a_read(parts):
    hints = {name: hint for name, hint in parts['hints'].items() if name != 'semantic'}
    model = tiny_model(parts, hints=hints).to(META)
    model.feature_cache = None
    with DeviceReads() as reads:
        model(mixed_batch(), mode='loss')
    assert reads.by_hopmm == []
    assert len(reads.readers) <= 1  # transformers looks at the position ids


def test_merging_costs_one_read_for_the_whole_batch():
    model = tiny_model(PAPER_PARTS, reducer=dict(type='AffinityMerge'))
    assert len(reads_of_a_pass(model, mixed_batch())) == 1


@needs_qwen3_vl
def test_qwen3_vls_merger_and_positions_never_read_the_device():
    model = tiny_model(QWEN3_VL_PARTS)
    samples = mixed_batch()
    expected = model(samples, mode='embed')
    model.to(META)
    with DeviceReads() as reads:
        inputs = model(samples, mode='embed')
    assert reads.by_hopmm == []
    assert inputs['position_ids'].shape == expected['position_ids'].shape


class MaskedOnTheDevice(Hint):
    out_width = 8

    def __init__(self):
        super().__init__()
        self.token = nn.Parameter(torch.ones(1, 1, 8))

    def forward(self, features, context):
        values = self.token.expand(len(context.frames), 2, 8)
        return Tokens(values, values[..., 0] > 0)


def test_a_plugins_own_mask_costs_one_read_and_only_if_the_llm_gets_it():
    hints = dict(own=dict(type=MaskedOnTheDevice))
    assert len(reads_of_a_pass(tiny_model(hints=hints), one_clip()[:1])) == 0
    model = tiny_model(hints=hints, fusion=dict(type='Concatenation'))
    assert len(reads_of_a_pass(model, one_clip()[:1])) == 1


def test_the_hosts_copy_of_a_mask_is_dropped_once_it_may_be_wrong():
    host = torch.tensor([[True, False]])
    mask = mirrored(host, META)
    assert host_copy(derive(torch.logical_not, mask)).tolist() == [[False, True]]
    assert host_copy(~mask) is None
    mask[:, 0] = False  # through a view
    assert host_copy(mask) is None
    with torch.inference_mode():
        assert host_copy(mirrored(host, META)) is None


class Masks(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.given = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is scaled_dot_product_attention:
            self.given.append((kwargs or {}).get('attn_mask') is not None)
        return func(*args, **kwargs or {})


def test_attention_gets_a_mask_only_where_one_is_needed():
    model = tiny_model(PAPER_PARTS)
    short = Sample('Go?', [frame(1)], ['No.'])
    long = Sample('Ok?', [frame(2), frame(3)], ['Not before the bus has gone.'])
    model([short, long])  # the teachers are not at issue
    with Masks() as masks:
        model([short, long], mode='loss')
        model([long], mode='predict')
    assert masks.given and not any(masks.given)
    with Masks() as masks:
        model([short, replace(long, question='Is it safe?')], mode='loss')
    assert masks.given == [True, False, False]  # the fusion's, for the padded question
