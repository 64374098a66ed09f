"""Builds transformers' models quietly, on the meta device, and ready to compile.

Its progress bars and loading reports are silenced, since hopmm checks loads itself. Swin in version
4 reads its drop-path rates out of a tensor, which a meta tensor refuses. Version 5 installs the
hooks behind `output_hidden_states` at the first call, under a lock that causes a graph break.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel
from transformers.utils import logging


@contextmanager
def quiet_transformers() -> Iterator[None]:
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()


class _LinspaceOnCpu(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        device = {'device': 'cpu'} if func is torch.linspace else {}
        return func(*args, **{**device, **(kwargs or {})})


@contextmanager
def building_on(device: torch.device | str) -> Iterator[None]:
    with torch.device(device):
        if torch.device(device).type == 'meta':
            with _LinspaceOnCpu():
                yield
        else:
            yield


def install_output_hooks(model: nn.Module) -> None:
    with suppress(ImportError):  # earlier versions have no such hooks
        from transformers.utils.output_capturing import maybe_install_capturing_hooks

        for module in model.modules():
            if isinstance(module, PreTrainedModel):
                maybe_install_capturing_hooks(module)
