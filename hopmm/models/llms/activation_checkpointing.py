"""Activation checkpointing that also works on frozen layers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


def recompute_activations(layers: nn.Module) -> None:
    """Makes each of `layers` recompute its activations in the backward pass.

    transformers' own gradient checkpointing acts only in training mode, and a frozen LLM stays in
    eval mode.
    """
    for layer in layers.children():
        layer.forward = partial(_recomputed, layer.forward)


def _recomputed(forward: Callable, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)
