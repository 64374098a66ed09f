import os
import shutil
import subprocess
import sys

import pytest
import torch
from mmengine.config import Config
from safetensors.torch import load_file
from torch.testing import assert_close

from hopmm import HoPInferencer, UserError
from hopmm.apis.quantize import quantize
from hopmm.errors import HopmmWarning
from hopmm.models.checkpoints.folder import save_checkpoint
from hopmm.models.llms.awq import _config, _round, _torchao
from hopmm.models.llms.int4 import Int4Linear
from hopmm.models.tiny import shrink
from tests.helpers import (
    SMALL_PARTS,
    build,
    error_of,
    mixed_batch,
    needs_base,
    output_of,
    wake_fusion,
)

GPU = pytest.param('cuda', marks=pytest.mark.skipif(not torch.cuda.is_available(), reason='no GPU'))


@pytest.mark.parametrize('device', ['cpu', GPU])
@pytest.mark.parametrize('rows', [1, 40])
def test_both_products_give_torchaos_own_result(rows, device):
    torch.manual_seed(0)
    peer, columns = torch.nn.Linear(576, 64), torch.rand(576) + 0.5
    tensors = _round(peer.weight.data, 64) | {'input_scale': columns, 'bias': peer.bias.data}
    layer, inputs = Int4Linear(tensors).to(device), torch.randn(1, rows, 576)
    _torchao().quantize_(peer, _config(64))
    tolerance = 3e-2 if rows == 1 else 1e-4  # the kernel takes bf16
    assert_close(layer(inputs.to(device)).cpu(), peer(inputs * columns), atol=tolerance, rtol=0)
    assert layer.packed is not None


@pytest.mark.parametrize('fault', ['refused', 'wrong'])
def test_falling_back_from_the_kernel_warns_once_and_stays_right(fault, monkeypatch):
    monkeypatch.setattr('hopmm.models.llms.int4._warned_devices', set())
    group = 16 if fault == 'refused' else 32  # the kernel takes no group below 32
    if fault == 'wrong':
        monkeypatch.setattr(Int4Linear, '_multiply', lambda *_: torch.zeros(1, 32))
    inputs = torch.randn(1, 64)
    with pytest.warns(HopmmWarning, match=r'4-bit kernel .* \(32, 64\) on cpu .* slower') as caught:
        for _ in range(2):
            peer = torch.nn.Linear(64, 32, bias=False)
            layer = Int4Linear(_round(peer.weight.data, group) | {'input_scale': torch.ones(64)})
            _torchao().quantize_(peer, _config(group))
            assert_close(layer(inputs), peer(inputs), atol=1e-4, rtol=0)
    assert [warning.category for warning in caught].count(HopmmWarning) == 1


def source_in(folder, **sizes):
    """Its LLM has a few large channels, as real ones do, which is what AWQ is for."""
    cfg = shrink(SMALL_PARTS)
    cfg['llm']['architecture'].update({'hidden_size': 96, 'intermediate_size': 128, **sizes})
    model = wake_fusion(build(cfg))
    for name, weight in model.llm.layers.named_parameters():
        if 'layernorm' in name:
            weight.data[::16] *= 20
        elif name.endswith(('q_proj.weight', 'k_proj.weight')):
            weight.data *= 0.1
    save_checkpoint(folder, model, {'config': {'model': cfg, 'precision': 'fp32'}})
    return folder


@pytest.fixture(scope='module')
def quantized(tmp_path_factory, toy_table):
    folder = tmp_path_factory.mktemp('int4')
    source = source_in(folder / 'source', tie_word_embeddings=True, attention_bias=True)
    return folder, {
        m: quantize(source, toy_table, folder / m, method=m) for m in ('awq', 'rounding')
    }


def test_every_layer_is_quantized_and_awq_stays_closer_than_rounding(quantized):
    folder, results = quantized
    assert results['awq']['layers'] == {32: 12, 64: 2}
    stored = load_file(folder / 'awq/llm/int4.safetensors')
    assert [n for n, t in stored.items() if n.endswith('weight') and t.ndim > 1] == [
        'model.embed_tokens.weight'
    ]
    full, awq, rounding = (
        HoPInferencer(folder / name).model(mixed_batch()) for name in ('source', 'awq', 'rounding')
    )
    assert (awq - full).norm() < (rounding - full).norm() < 0.5 * full.norm()
    assert results['awq']['kl'] < results['rounding']['kl']


@needs_base
@pytest.mark.parametrize('device', ['cpu', GPU])
def test_the_weights_are_packed_at_load_time_and_compile_as_one_graph(quantized, device):
    torch.compiler.reset()
    options = dict(fullgraph=True, **({'backend': 'aot_eager'} if device == 'cpu' else {}))
    model = HoPInferencer(quantized[0] / 'awq', device=device, compile=options).model
    packed = {name: x for name, x in model.named_buffers() if name.endswith('.packed')}
    assert len(packed) == 14 and not packed.keys() & model.state_dict().keys()
    expected = HoPInferencer(quantized[0] / 'awq', device=device).model(mixed_batch(), 'predict')
    for _ in range(3):  # a CUDA graph is warmed up, recorded and replayed
        assert model(mixed_batch(), 'predict') == expected
    assert all(model.get_buffer(name) is x for name, x in packed.items())


@pytest.mark.slow
def test_what_is_stored_loads_on_another_kind_of_processor(quantized):
    folder, _ = quantized
    code = (
        'import sys, hopmm; from hopmm.structures import Sample\n'
        "print(hopmm.HoPInferencer(sys.argv[1]).model([Sample('Go?')], 'predict', 4)[0].log_prob)"
    )
    here, plain = (
        float(subprocess.check_output([sys.executable, '-c', code, folder / 'awq'], env=env))
        for env in (os.environ, {**os.environ, 'ATEN_CPU_CAPABILITY': 'default'})
    )
    assert plain == pytest.approx(here, rel=0.02, abs=0.02)


@needs_base
@pytest.mark.parametrize(('kind', 'precision'), [('qwen3_vl', 'fp32'), ('qwen3_5', 'bf16')])
def test_a_base_is_quantized_and_opens_without_its_source(
    kind, precision, base_folder, toy_table, tmp_path
):
    source = shutil.copytree(base_folder(kind), tmp_path / 'source')
    cfg = Config(dict(model=dict(type='HoP', base=str(source)), precision=precision))
    with pytest.raises(UserError, match="QLoRA takes 'nf4'"):
        build(dict(cfg.model, llm=dict(quantize='int4')))
    result = quantize(cfg, toy_table, tmp_path / 'out', samples=2)
    full = HoPInferencer(cfg).model(mixed_batch()).float()
    shutil.rmtree(source)
    small = HoPInferencer(tmp_path / 'out').model
    layers = [each for each in small.modules() if isinstance(each, Int4Linear)]
    assert len(layers) == sum(result['layers'].values()) > 0
    assert 0 < (small(mixed_batch()) - full).norm() < 0.7 * full.norm()  # unrelated logits give 1.4
    assert [path.name for path in tmp_path.glob('out/base/*.safetensors')] == ['int4.safetensors']
    with pytest.raises(UserError, match='train the model that it came from'):
        build(dict(type='HoP', base=str(tmp_path / 'out/base'), llm=dict(lora={})))


def test_what_cannot_be_quantized_is_named(quantized, toy_table, tmp_path, capsys):
    with pytest.raises(UserError, match=r'layers\.0\.mlp\.down_proj: 16 does not divide 100'):
        quantize(source_in(tmp_path / 'odd', intermediate_size=100), toy_table, tmp_path / 'out')
    command = ['quantize', '--data', toy_table, '--out', tmp_path / 'out', '--model']
    assert 'quantized already' in error_of(capsys, *command, quantized[0] / 'awq')
    assert output_of(capsys, *command, quantized[0] / 'source', '--samples', 2).endswith('out\n')
