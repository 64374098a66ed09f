"""Chooses the device, and never falls back to the CPU beside a GPU that PyTorch cannot use."""

import os
from pathlib import Path

import torch

from hopmm.errors import UserError, first_line

_REMEDY = (
    'install the build of torch that suits its driver (see docs/install.md), or set '
    'CUDA_VISIBLE_DEVICES= to run on the CPU'
)


def has_gpu() -> bool:
    """Whether PyTorch sees a GPU. Raises if the machine has an NVIDIA card that it does not see."""
    if torch.cuda.is_available():
        return True
    if _has_nvidia_card() and not is_cpu_requested():
        try:
            torch.cuda.init()  # for its reason
        except (RuntimeError, AssertionError) as error:
            raise _unusable(error) from error
    return False


def is_cpu_requested() -> bool:
    return os.environ.get('CUDA_VISIBLE_DEVICES') in ('', '-1')


def default_device() -> torch.device:
    if not has_gpu():
        return torch.device('cpu')
    device = torch.device('cuda', torch.cuda.current_device())
    try:
        torch.ones(1, device=device)  # a build may see a card that it has no kernels for
    except RuntimeError as error:
        if 'no kernel image' in str(error):
            raise _unusable(error) from error
        raise UserError(f'cannot use the device {device}: {first_line(error)}') from error
    return device


def check_device(device: str | torch.device | None) -> None:
    if str(device).startswith('cuda'):
        has_gpu()  # for its remedy
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError) as error:
        raise UserError(f'cannot use the device {device!r}: {first_line(error)}') from error


def choose_attention_backends() -> None:
    """Turns cuDNN's attention off for the process, unless `HOPMM_CUDNN_ATTENTION=1`.

    PyTorch prefers it from the H100 on. It builds a plan for each new sequence length, and ours
    change at every step and token. Its masked backward pass has also given NaN.
    """
    torch.backends.cuda.enable_cudnn_sdp(os.environ.get('HOPMM_CUDNN_ATTENTION') == '1')


def _has_nvidia_card() -> bool:
    # torch counts cards through NVML, which works with any driver. A CPU build counts none.
    return torch.cuda.device_count() > 0 or any(Path('/dev').glob('nvidia[0-9]*'))


def _unusable(error: Exception) -> UserError:
    return UserError(
        f"torch {torch.__version__} cannot use this machine's NVIDIA GPU ({first_line(error)}); "
        f'{_REMEDY}'
    )
