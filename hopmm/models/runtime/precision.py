"""bf16 autocast where the hardware has bf16, and plain fp32 elsewhere."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from hopmm.errors import UserError
from hopmm.models import Backbone, HoP
from hopmm.utils.compat.cpu import WidenedProducts


def choose_precision(precision: str, device: torch.device) -> str:
    if precision not in ('auto', 'bf16', 'fp32'):
        raise UserError(f"precision must be 'auto', 'bf16' or 'fp32', not {precision!r}")
    if precision != 'auto':
        return precision
    return 'bf16' if has_native_bf16(device) else 'fp32'


def has_native_bf16(device: torch.device) -> bool:
    """Whether the hardware has bf16. Emulated bf16 trains many times slower than fp32."""
    if device.type == 'cuda':
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == 'cpu' and torch.cpu._is_avx512_bf16_supported()


def narrow_frozen_towers(model: HoP) -> None:
    """Casts the frozen towers' linear layers to bf16 once, as autocast would at every call."""
    for tower in frozen_towers(model):
        for layer in filter(lambda child: type(child) is nn.Linear, tower.modules()):
            layer.bfloat16()


def frozen_towers(model: HoP) -> Iterator[Backbone]:
    for part in (model.encoder, *model.hints.values()):
        for child in part.children():
            if isinstance(child, Backbone) and not any(w.requires_grad for w in child.parameters()):
                yield child


class Bf16Autocast:
    """Hooks that run a model's `forward` under autocast, whichever loop or API calls it."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self.device_type = device.type
        self.is_emulated = device.type == 'cpu' and not has_native_bf16(device)
        self._open: list[ExitStack] = []
        model.register_forward_pre_hook(self._enter)
        model.register_forward_hook(self._exit, always_call=True)
        if isinstance(model, HoP):
            model.autocast = self.entered

    def entered(self) -> ExitStack:
        contexts = ExitStack()
        contexts.enter_context(torch.autocast(self.device_type, torch.bfloat16))
        if self.is_emulated and not torch.is_grad_enabled():
            contexts.enter_context(WidenedProducts())
        return contexts

    def _enter(self, *_: Any) -> None:
        self._open.append(self.entered())

    def _exit(self, *_: Any) -> None:
        self._open.pop().close()
