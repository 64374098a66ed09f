"""Quantizes an LLM's layers to 4 bits with torchao's AWQ (activation-aware quantization)."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

from hopmm.errors import UserError, import_extra
from hopmm.models.llms.int4 import Int4Linear, pack_int4

_TEXT_TOKENS = 32  # at a sequence's end, where the question and the answer are


def linear_layers(llm: Any) -> dict[str, nn.Linear]:
    """Returns the blocks' linear layers by name. Any other layer with a matrix is an error."""
    layers = {}
    for name, module in llm.layers.named_modules():
        if type(module) is nn.Linear:
            layers[name] = module
        elif isinstance(module, Int4Linear):
            raise UserError('the model is quantized already; name its source')
        elif isinstance(module, nn.Conv1d):  # linear attention's, which is tiny
            continue
        elif any(weight.ndim > 1 for weight in module.parameters(recurse=False)):
            raise UserError(f'cannot quantize layers.{name}, a {type(module).__name__}')
    return layers


def group_for(name: str, layer: nn.Linear, group_size: int) -> int:
    """Returns the largest divisor of `group_size` that divides the layer's input width.

    For example, 128 becomes 64 for SmolLM2's width of 576.
    """
    if (group := math.gcd(layer.in_features, group_size)) < 16:
        raise UserError(f'cannot quantize layers.{name}: 16 does not divide {layer.in_features}')
    return group


@contextmanager
def recording_inputs(llm: Any, tokens: int) -> Iterator[dict[str, list[Tensor]]]:
    """Records each linear layer's inputs for calibration, by the layer's name.

    About `tokens` tokens of each sequence are kept: half from the frames, and half from its end.
    """
    inputs: dict[str, list[Tensor]] = defaultdict(list)

    def record(name: str, _: Any, given: tuple) -> None:
        rows, offset = given[0].flatten(0, -2), len(inputs[name])
        for part in (rows[:-_TEXT_TOKENS], rows[-_TEXT_TOKENS:]):
            stride = max(2 * len(part) // tokens, 1)
            inputs[name].append(part[offset // 2 % stride :: stride].to('cpu', copy=True))

    with ExitStack() as hooks:
        for name, layer in linear_layers(llm).items():
            hooks.enter_context(layer.register_forward_pre_hook(partial(record, name)))
        yield inputs


@torch.no_grad()
def quantize_layers(llm: Any, group_size: int, inputs: Mapping[str, list[Tensor]] | None) -> None:
    """Quantizes the layers in place: with AWQ on the recorded `inputs`, or else by rounding."""
    names = list(linear_layers(llm))
    for name in tqdm(names, 'Quantizing', unit='layer', disable=None):
        layer = llm.layers.get_submodule(name)
        weight, group = layer.weight.float(), group_for(name, layer, group_size)
        columns = _search(weight, group, inputs[name]) if inputs else torch.ones_like(weight[0])
        tensors = _round(weight * columns, group) | {'input_scale': 1 / columns}
        bias = {} if layer.bias is None else {'bias': layer.bias.data}
        llm.layers.set_submodule(name, Int4Linear(tensors | bias))
    llm.quantize = 'int4'
    pack_int4(llm)


def _search(weight: Tensor, group: int, inputs: list[Tensor]) -> Tensor:
    """Returns AWQ's scale for each input column."""
    observer = import_extra('torchao.prototype.awq.core', 'quantize', 'AWQ').AWQObserver
    search = observer(weight, None, _config(group))
    search(torch.cat(inputs).float(), None)
    return search.calculate_qparams()


def _round(weight: Tensor, group: int) -> dict[str, Tensor]:
    holder = nn.Linear(1, 1, bias=False)
    holder.weight = nn.Parameter(weight, requires_grad=False)
    _torchao().quantize_(holder, _config(group))
    rounded: Any = holder.weight
    left, right = (rounded.qdata + 8).to(torch.uint8).chunk(2, dim=1)
    zero = (rounded.zero_point + 8).to(torch.int8)
    return {'levels': left | right << 4, 'scale': rounded.scale.float(), 'zero': zero}


def _config(group: int) -> Any:
    ao = _torchao()
    return ao.IntxWeightOnlyConfig(
        weight_dtype=torch.int4,  # type: ignore[attr-defined]
        granularity=ao.PerGroup(group),
        mapping_type=ao.MappingType.ASYMMETRIC,
    )


def _torchao() -> Any:
    return import_extra('torchao.quantization', 'quantize', 'quantizing')
