from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from hopmm import UserError
from hopmm.models.runtime.precision import choose_precision

CPU, CPU_INFO = torch.device('cpu'), Path('/proc/cpuinfo')


@pytest.mark.skipif(not CPU_INFO.exists(), reason='needs Linux')
def test_on_a_cpu_auto_follows_the_flags_that_linux_reports():
    has_bf16 = 'avx512_bf16' in CPU_INFO.read_text().split()
    assert choose_precision('auto', CPU) == ('bf16' if has_bf16 else 'fp32')


@pytest.mark.parametrize(
    ('capability', 'expected'),
    [((7, 0), 'fp32'), ((7, 5), 'fp32'), ((8, 0), 'bf16'), ((9, 0), 'bf16')],
    ids=['V100', 'T4', 'A100', 'H100'],
)
def test_on_a_gpu_auto_is_bf16_from_ampere_on(monkeypatch, capability, expected):
    """Only the card is faked, and PyTorch judges it. Older cards can emulate bf16, slowly."""
    card = SimpleNamespace(major=capability[0], minor=capability[1])
    monkeypatch.setattr(torch.cuda, 'is_available', lambda: True)
    monkeypatch.setattr(torch.cuda, 'current_device', lambda: 0)
    monkeypatch.setattr(torch.cuda, 'get_device_properties', lambda _: card)
    monkeypatch.setattr(torch.cuda, '_check_bf16_tensor_supported', lambda _: True)
    assert torch.cuda.is_bf16_supported()
    assert choose_precision('auto', torch.device('cuda')) == expected


def test_a_named_precision_is_kept_and_an_unknown_one_is_refused():
    assert [choose_precision(name, CPU) for name in ('bf16', 'fp32')] == ['bf16', 'fp32']
    with pytest.raises(UserError, match="not 'fp16'"):
        choose_precision('fp16', CPU)
