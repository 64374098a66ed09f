"""An NVIDIA card that PyTorch cannot use, with torch.cuda's answers imitated."""

import logging
import sys
import warnings

import pytest
import torch

from hopmm import HoPInferencer, UserError
from hopmm.cli.running import without_known_noise
from hopmm.engine.processes import join_process_group
from hopmm.models.tiny import shrink
from hopmm.utils.devices import default_device
from tests.helpers import HOP, SMALL_PARTS, build, error_of, output_of, tiny_config


def refuse(reason):
    def fail(*_, **__):
        raise RuntimeError(reason)

    return fail


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.delenv('CUDA_VISIBLE_DEVICES', raising=False)
    monkeypatch.setattr(torch.cuda, 'is_available', lambda: False)


@pytest.fixture
def old_driver(no_gpu, monkeypatch):
    monkeypatch.setattr(torch.cuda, 'device_count', lambda: 8)
    monkeypatch.setattr(torch.cuda, 'init', refuse('The NVIDIA driver on your system is too old'))


def test_an_old_driver_stops_the_commands_and_env_explains_it(old_driver, tmp_path, capsys):
    for command in (['train', HOP, '--work-dir', tmp_path], ['train', HOP, '--dry-run']):
        error = error_of(capsys, *command, '--tiny')
        assert 'too old' in error and 'CUDA_VISIBLE_DEVICES=' in error and 'install.md' in error
    with pytest.raises(UserError, match='too old'):
        join_process_group()
    said = output_of(capsys, 'env')
    assert 'too old' in said and 'flash-linear-attention' in said


def test_the_cpu_can_be_asked_for(old_driver, toy_table, tmp_path, monkeypatch):
    assert HoPInferencer(tiny_config(toy_table, tmp_path), device='cpu').model
    monkeypatch.setenv('CUDA_VISIBLE_DEVICES', '')
    assert default_device().type == 'cpu'


def test_a_card_without_kernels_in_this_build_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, 'is_available', lambda: True)
    monkeypatch.setattr(torch.cuda, 'current_device', lambda: 0)
    monkeypatch.setattr(torch, 'ones', refuse('CUDA error: no kernel image is available'))
    with pytest.raises(UserError, match=r'no kernel image.*install the build'):
        default_device()


def test_nccl_becomes_gloo_only_if_the_cpu_is_asked_for(no_gpu, monkeypatch):
    joined = []
    monkeypatch.setattr('hopmm.utils.devices._has_nvidia_card', lambda: False)
    monkeypatch.setattr(torch.distributed, 'init_process_group', lambda b, **_: joined.append(b))
    with pytest.raises(UserError, match="backend is 'nccl'"):
        join_process_group('nccl')
    join_process_group()
    monkeypatch.setenv('CUDA_VISIBLE_DEVICES', '')
    join_process_group('nccl')
    assert joined == ['gloo', 'gloo']


def test_only_known_noise_is_hidden(monkeypatch, caplog):
    monkeypatch.setattr(sys, 'warnoptions', [])
    slow = '`chunk_gated_delta_rule` is falling back ... This is correct but much slower.'
    logger = logging.getLogger('transformers.integrations.hub_kernels')
    monkeypatch.setattr(logger, 'handlers', [caplog.handler])
    monkeypatch.setattr(logger, 'propagate', False)
    caplog.handler.setLevel(logging.WARNING)
    with warnings.catch_warnings(record=True) as shown, without_known_noise():
        warnings.showwarning('CUDA initialization: the driver is too old', UserWarning, '', 1)
        warnings.warn('torch.meshgrid: in an upcoming release, it will be', stacklevel=1)
        logger.warning(slow)
        logger.warning('Sending process %s closing signal %s', 1, 'SIGTERM')
    assert [str(each.message)[:4] for each in shown] == ['CUDA'] and caplog.messages == [slow]


def test_cudnns_attention_is_off_unless_it_is_asked_for(monkeypatch):
    for value in ('1', ''):
        monkeypatch.setenv('HOPMM_CUDNN_ATTENTION', value)
        build(shrink({**SMALL_PARTS, 'hints': None, 'fusion': None}))
        assert torch.backends.cuda.cudnn_sdp_enabled() == bool(value)
