import pytest
import torch

from hopmm import UserError
from hopmm.runtime.precision import choose_precision


@pytest.mark.parametrize(('native', 'expected'), [(True, 'bf16'), (False, 'fp32')])
def test_auto_follows_the_hardware(monkeypatch, native, expected):
    assert isinstance(torch.cpu._is_avx512_bf16_supported(), bool)
    monkeypatch.setattr(torch.cpu, '_is_avx512_bf16_supported', lambda: native)
    monkeypatch.setattr(torch.cuda, 'is_bf16_supported', lambda including_emulation: native)
    for device in map(torch.device, ('cpu', 'cuda')):
        assert choose_precision('auto', device) == expected
        assert choose_precision('fp32', device) == 'fp32'
    with pytest.raises(UserError, match="not 'fp16'"):
        choose_precision('fp16', torch.device('cpu'))
