"""`torch.compile`, applied from outside the model."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from hopmm.config.components import arguments_of, check_keys
from hopmm.errors import UserError
from hopmm.models import HoP
from hopmm.models.runtime.precision import frozen_towers
from hopmm.utils.compat.transformers_building import install_output_hooks

_MODES_WITHOUT_GRAPHS = {'reduce-overhead': 'default', 'max-autotune': 'max-autotune-no-cudagraphs'}


def compile_options(setting: Any) -> dict[str, Any] | None:
    """Turns a config's `compile` into arguments of `torch.compile`, or None if it is off."""
    if setting is None or isinstance(setting, bool):
        return {} if setting else None
    if not isinstance(setting, Mapping):
        raise UserError(
            f"compile must be True, False or a dict such as dict(mode='max-autotune'), "
            f'not {setting!r}'
        )
    taken = (arguments_of(torch.compile) or set()) - {'model'}
    check_keys(setting, taken, 'compile', 'torch.compile')
    return dict(setting)


def compile_model(model: HoP, device: torch.device, options: Mapping[str, Any]) -> None:
    """Compiles the frozen image towers and the decoding step, each at its first call."""
    for tower in frozen_towers(model):
        if tower.model.main_input_name == 'pixel_values':
            install_output_hooks(tower)
            # A new frame size gets a graph of its own. Symbolic sizes take minutes to compile.
            tower.model.compile(**{'dynamic': False, **without_cuda_graphs(options)})
            tower.register_forward_pre_hook(_mark_batch_dynamic, with_kwargs=True)
    has_choice = {'mode', 'options', 'backend'} & options.keys()
    graphs = {'mode': 'reduce-overhead'} if device.type == 'cuda' and not has_choice else {}
    model.llm.compile_step({**graphs, **options})


def without_cuda_graphs(options: Mapping[str, Any]) -> dict[str, Any]:
    """A CUDA graph overwrites its last outputs, and a tower's are kept from call to call."""
    own = dict(options)
    if own.get('mode') in _MODES_WITHOUT_GRAPHS:
        own['mode'] = _MODES_WITHOUT_GRAPHS[own['mode']]
    if own.get('backend') == 'cudagraphs':
        own['backend'] = 'aot_eager'
    if (own.get('options') or {}).get('triton.cudagraphs'):
        own['options'] = {**own['options'], 'triton.cudagraphs': False}
    return own


def _mark_batch_dynamic(tower: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
    """Marks the batch dimension as dynamic, since it varies with the number of cache misses."""
    if len(pixels := kwargs.get('pixel_values', ())) > 1:
        torch._dynamo.maybe_mark_dynamic(pixels, 0)
