"""Runs the 4-bit LLMs that `hopmm quantize` writes, with PyTorch alone."""

import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn.functional import linear

from hopmm.errors import HopmmWarning, UserError, first_line
from hopmm.models.pretrained.modules import Pretrained, shape_mismatches, without_parameters

WEIGHTS = 'int4.safetensors'  # not model.safetensors, which transformers would load in part
_BUFFERS = ('levels', 'scale', 'zero', 'input_scale')
_FEW_ROWS = 16  # with more input rows, dequantizing the weights is faster than the 4-bit kernel
_CHUNK = 2**21  # weights dequantized at once on a CPU, so that they stay in its cache
_warned_devices: set[torch.device] = set()


class Int4Linear(nn.Module):
    """A linear layer with 4-bit weights, quantized in groups of columns.

    It computes `y = (x * input_scale) @ W.T + bias`, where `W = (level - zero) * scale`. Each byte
    of `levels` holds a column of W's left half in its low four bits, and one of the right half in
    its high four bits. The kernel's own packing is never stored, since it depends on the processor.
    """

    levels: Tensor
    scale: Tensor
    zero: Tensor
    input_scale: Tensor
    packed: Tensor | None
    table: Tensor

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        super().__init__()
        for name in _BUFFERS:
            self.register_buffer(name, tensors[name])
        self.bias = nn.Parameter(tensors['bias'], False) if 'bias' in tensors else None
        self._packed_on: torch.device | None = None

    def forward(self, inputs: Tensor) -> Tensor:
        device = inputs.device
        if self._packed_on != device:  # it has moved since it was loaded
            self.pack()
        dtype = torch.bfloat16 if torch.is_autocast_enabled(device.type) else inputs.dtype
        rows = (inputs * self.input_scale).flatten(0, -2)
        with torch.autocast(device.type, enabled=False):
            if len(rows) <= _FEW_ROWS and self.packed is not None:
                outputs = self._multiply(rows).to(dtype)
            else:
                rows = rows.to(dtype)
                outputs = torch.cat([linear(rows, part) for part in self._dequantize(dtype)], dim=1)
        outputs = outputs.unflatten(0, inputs.shape[:-1])
        return outputs if self.bias is None else outputs + self.bias.to(dtype)

    def _dequantize(self, dtype: torch.dtype) -> Iterator[Tensor]:
        """Yields W in chunks of rows."""
        half = self.levels.shape[1]
        count = max(_CHUNK // (2 * half), 1) if self.levels.is_cpu else len(self.levels)
        for levels, scale, zero in zip(
            *(tensor.split(count) for tensor in (self.levels, self.scale, self.zero)), strict=True
        ):
            weight = levels.new_empty((len(levels), 2 * half), dtype=dtype)
            weight[:, :half], weight[:, half:] = levels & 15, levels >> 4
            groups = weight.view(*scale.shape, -1)
            groups.sub_(zero[..., None].to(dtype)).mul_(scale[..., None].to(dtype))
            yield weight

    @torch.no_grad()
    def pack(self) -> None:
        """Packs the weights for PyTorch's 4-bit matmul kernel on their device.

        The results are buffers, which a CUDA graph reads in place. If the kernel refuses this layer
        or gives a wrong result, this warns and leaves `packed` None.
        """
        levels, aten = torch.cat([self.levels & 15, self.levels >> 4], dim=1), torch.ops.aten
        offset = (8 - self.zero.float()) * self.scale
        table = torch.stack([self.scale.T, offset.T], dim=-1).bfloat16().contiguous()
        self._packed_on = levels.device
        self.register_buffer('table', table, persistent=False)
        try:
            if levels.is_cpu:
                packed = aten._convert_weight_to_int4pack_for_cpu(levels.int(), 1)
            else:
                packed = aten._convert_weight_to_int4pack(levels[:, ::2] << 4 | levels[:, 1::2], 2)
            self.register_buffer('packed', packed, persistent=False)
            fault = None if self._is_kernel_right() else 'its result is wrong'
        except RuntimeError as refusal:
            fault = first_line(refusal)
        if fault:
            self.register_buffer('packed', None, persistent=False)
            _warn_of_fallback(levels, fault)

    def _multiply(self, rows: Tensor) -> Tensor:
        aten, group = torch.ops.aten, rows.shape[1] // self.scale.shape[1]
        multiply = aten._weight_int4pack_mm_for_cpu if rows.is_cpu else aten._weight_int4pack_mm
        return multiply(rows.bfloat16().contiguous(), self.packed, group, self.table.bfloat16())

    def _is_kernel_right(self) -> bool:
        probe = torch.arange(len(self.input_scale), device=self.levels.device).sin()[None]
        expected = linear(probe.bfloat16().float(), next(self._dequantize(torch.float32))).float()
        error = (self._multiply(probe)[:, : expected.shape[1]].float() - expected).norm()
        return bool(error <= 0.05 * expected.norm())


def pack_int4(model: nn.Module) -> None:
    """Packs every 4-bit layer now. In a compiled step, the results would be a graph's outputs."""
    for layer in model.modules():
        if isinstance(layer, Int4Linear):
            layer.pack()


def _warn_of_fallback(levels: Tensor, reason: str) -> None:
    """Warns once for each device, since an LLM has hundreds of layers that fail alike."""
    if levels.device not in _warned_devices:
        _warned_devices.add(levels.device)
        message = (
            f"PyTorch's 4-bit kernel cannot run a layer of shape {tuple(levels.shape)} on "
            f'{levels.device} ({reason}); such layers are dequantized in every step, so decoding '
            'is slower'
        )
        warnings.warn(message, HopmmWarning, stacklevel=1)


class Int4Backbone(Pretrained):
    """A transformers model that loads its 4-bit layers from `WEIGHTS`, with no 16-bit copy."""

    def __init__(self, model_class: Any, config: Any, folder: str | None) -> None:
        if not folder or not Path(folder, WEIGHTS).is_file():
            raise UserError("quantize='int4' is for the folders that `hopmm quantize` writes")
        with without_parameters():
            model = model_class(config)
        super().__init__(model.requires_grad_(False), str(Path(folder, WEIGHTS)))

    def load(self, as_stored: bool = False) -> None:
        super().load(as_stored=True)

    def _adopt(self, tensors: dict[str, Tensor]) -> dict[str, list[str]]:
        return adopt_int4(self.model, tensors)


def adopt_int4(model: Any, tensors: dict[str, Tensor]) -> dict[str, list[str]]:
    """Fills a model that has no parameters yet, and returns the names that misfit, by fault."""
    dtype = model.dtype
    for name, layer in list(model.named_modules()):
        if f'{name}.levels' in tensors and isinstance(layer, nn.Linear):
            keys = [*_BUFFERS, *['bias'] * (layer.bias is not None)]
            if lacking := [f'{name}.{key}' for key in keys if f'{name}.{key}' not in tensors]:
                return {'it lacks': lacking}
            model.set_submodule(name, Int4Linear({key: tensors[f'{name}.{key}'] for key in keys}))
    weights = {n: tensors[n].to(dtype) for n, _ in model.named_parameters() if n in tensors}
    if mismatches := shape_mismatches(tensors, model.state_dict()):
        return {'another shape in': mismatches}
    _, unused = model.load_state_dict({**tensors, **weights}, strict=False, assign=True)
    model.tie_weights()
    lacking = [name for name, weight in model.named_parameters() if weight.is_meta]
    return {'it lacks': lacking, 'nothing takes': unused}


def save_int4(lm: Any, folder: Path) -> None:
    lm.config.save_pretrained(folder)
    lm.generation_config.save_pretrained(folder)
    tied = lm.state_dict().keys() - dict(lm.named_parameters()) - dict(lm.named_buffers()).keys()
    tensors = {n: t.contiguous() for n, t in lm.state_dict().items() if n not in tied}
    save_file(tensors, folder / WEIGHTS)
