"""Modules that are built from an architecture first, and get a file's weights afterwards."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn

from hopmm.errors import UserError, first_line, some_of
from hopmm.models.pretrained.hub import reading
from hopmm.models.pretrained.weights import Prefixes, stream_tensors
from hopmm.utils.compat.transformers_building import building_on, quiet_transformers

_IDLE_NORM = 'swin.layernorm.'  # transformers 5 added it to Swin backbones, where it feeds nothing


class Pretrained(nn.Module):
    """Wraps a module whose weights are loaded strictly from a pretrained checkpoint.

    Args:
        model: The module, which gets its weights when `load` is called.
        source: A Hub id, a local folder or a weights file. With None, the weights stay random.
        layouts: The `Prefixes` that a checkpoint may store this module's tensors under.
        ignored: Tensors whose names contain one of these may go unused.
        others: The prefixes of the checkpoint's other parts. With them, any further tensor is an
            error; with None, only this module's own tensors are checked.
    """

    def __init__(
        self,
        model: nn.Module,
        source: str | None,
        layouts: Sequence[Prefixes] = ({'': ''},),
        ignored: Sequence[str] = (),
        others: Sequence[str] | None = None,
    ) -> None:
        super().__init__()
        self.model: Any = model
        self.source = source
        self.layouts = layouts
        self.ignored = ignored
        self.others = others
        self.fingerprint: str | None = None
        """A hash of the source's tensors, once they are loaded."""
        self.overwritten: set[str] = set()
        """The names of the tensors that a hopmm checkpoint has replaced since loading."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self.require_loaded()
        return self.model(*args, **kwargs)

    def require_loaded(self) -> None:
        if self.source is not None and self.fingerprint is None:
            raise RuntimeError(f'{self.source} is not loaded yet: call init_weights() on the model')

    def load(self, as_stored: bool = False) -> None:
        """Loads the weights from `source`, once, and records their fingerprint.

        Args:
            as_stored: Keeps the file's dtype and memory-maps the tensors, so that processes share
                them.
        """
        if self.source is None or self.fingerprint is not None:
            return
        dtype = next(self.model.parameters(), torch.empty(0)).dtype
        tensors, digest = {}, hashlib.sha256()
        for name, tensor in self.read_source():
            digest.update(f'{name}{list(tensor.shape)}{tensor.dtype}'.encode())
            digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
            # Copied one by one, so that the file is never in memory beside the model.
            keeps = as_stored or not tensor.is_floating_point()
            tensors[name] = tensor.to(tensor.dtype if keeps else dtype, copy=not as_stored)
        refuse_misfits(self.source, self._adopt(tensors))
        self.fingerprint = digest.hexdigest()

    def read_source(self) -> Iterator[tuple[str, Tensor]]:
        with reading(str(self.source)):
            tensors = stream_tensors(str(self.source), self.layouts, self.others)
            yield from ((name, tensor) for name, tensor in tensors if self._is_wanted(name))

    @property
    def architecture(self) -> dict | None:
        """The settings that an export rebuilds the model from, or None if it has none."""
        return None

    @property
    def companions(self) -> dict[str, Any]:
        """The JSON files that an export stores beside the weights, by file name."""
        return {}

    def _is_wanted(self, name: str) -> bool:
        return not any(part in name for part in self.ignored)

    def _adopt(self, tensors: dict[str, Tensor]) -> dict[str, list[str]]:
        """Loads the tensors into the model, and returns the names that did not fit, by fault."""
        own = self.model.state_dict()
        faults = {
            'it lacks': [name for name in own if name not in tensors],
            'nothing takes': [name for name in tensors if name not in own],
            'another shape in': shape_mismatches(tensors, own),
        }
        if not any(faults.values()):
            self.model.load_state_dict(tensors)
        return faults


class Backbone(Pretrained):
    """Wraps a transformers model. With a `source`, it stays on the meta device until it is loaded.

    Args:
        model_class: The model's class in transformers.
        config: The transformers config to build it from.
        source: A Hub id, a local folder or a weights file. With None, the weights stay random.
        layouts: The `Prefixes` that a checkpoint may store this model's tensors under.
        ignored: Tensors whose names contain one of these may go unused.
        frozen: Whether the weights are left out of training.
        others: The prefixes of the checkpoint's other parts. See `Pretrained`.
    """

    load_options: Mapping[str, Any] = {}
    """Further arguments of `from_pretrained`."""

    def __init__(
        self,
        model_class: Any,
        config: Any,
        source: str | None,
        layouts: Sequence[Prefixes] = ({'': ''},),
        ignored: Sequence[str] = (),
        frozen: bool = True,
        others: Sequence[str] | None = None,
    ) -> None:
        self._architecture = architecture_of(config)
        with building_on('meta' if source else torch.empty(0).device), quiet_transformers():
            model = model_class(config)
        super().__init__(model.requires_grad_(not frozen), source, layouts, ignored, others)

    @property
    def architecture(self) -> dict:
        return self._architecture

    @property
    def companions(self) -> dict[str, Any]:
        return {'config.json': self.architecture}

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if 'pixel_values' in kwargs:
            kwargs['pixel_values'] = kwargs['pixel_values'].to(self.model.dtype)
        return super().forward(*args, **kwargs)

    def _adopt(self, tensors: dict[str, Tensor]) -> dict[str, list[str]]:
        dtypes = [tensor.dtype for tensor in tensors.values() if tensor.is_floating_point()]
        # from_pretrained knows how transformers has renamed tensors from version to version.
        try:
            with quiet_transformers(), torch.random.fork_rng(devices=[]):
                loaded, report = type(self.model).from_pretrained(
                    None,
                    config=self.model.config,
                    state_dict=tensors,
                    torch_dtype=reduce(torch.promote_types, dtypes),
                    output_loading_info=True,
                    ignore_mismatched_sizes=True,
                    **self.load_options,
                )
        except (RuntimeError, ValueError) as error:
            raise UserError(f'{self.source} does not fit: {first_line(error)}') from error
        for name, parameter in self.model.named_parameters():
            loaded.get_parameter(name).requires_grad_(parameter.requires_grad)
        self.model = loaded.train(self.training)
        mismatched = report['mismatched_keys']
        return {
            'it lacks': [
                n for n in report['missing_keys'] if self._is_wanted(n) and _IDLE_NORM not in n
            ],
            'nothing takes': list(report['unexpected_keys']),
            'another shape in': [key if isinstance(key, str) else key[0] for key in mismatched],
        }


def without_parameters(above: int = 0) -> Any:
    """Returns a context that puts new parameters of over `above` elements on the meta device.

    Buffers are computed as usual.
    """

    def to_meta(_: nn.Module, __: str, weight: nn.Parameter) -> Any:
        return (
            None if weight.is_meta or weight.numel() <= above else nn.Parameter(weight.to('meta'))
        )

    return nn.modules.module.register_module_parameter_registration_hook(to_meta)


def architecture_of(config: Any) -> dict:
    """Returns a transformers config as plain data, without the path that it was read from."""
    settings = json.loads(config.to_json_string(use_diff=False))
    settings.pop('_name_or_path', None)
    return settings


def refuse_misfits(source: str | None, faults: Mapping[str, Sequence[str]]) -> None:
    """Raises `UserError` for the first fault in `faults` that lists any tensor's name."""
    for fault, names in faults.items():
        if names:
            raise UserError(f'{source} does not fit: {fault} {some_of(names)}')


def load_pretrained(model: nn.Module, as_stored: bool = False, where: str = 'model') -> None:
    for name, part in pretrained_parts(model).items():
        try:
            part.load(as_stored)
        except UserError as error:
            owner = f'{where}.{name}'.rpartition('.')[0]
            raise type(error)(f'{owner}: {error}') from error


def keep_frozen_in_eval(module: nn.Module) -> None:
    """Puts frozen submodules in eval mode, so that dropout cannot randomise cached features."""
    for child in module.children():
        if any(parameter.requires_grad for parameter in child.parameters()):
            keep_frozen_in_eval(child)
        elif any(True for _ in child.parameters()):
            child.eval()


def pretrained_parts(model: nn.Module) -> dict[str, Pretrained]:
    return {name: part for name, part in model.named_modules() if isinstance(part, Pretrained)}


def shape_mismatches(given: Mapping[str, Tensor], own: Mapping[str, Tensor]) -> list[str]:
    return [
        f'{name} ({list(tensor.shape)} there, {list(own[name].shape)} here)'
        for name, tensor in given.items()
        if name in own and tensor.shape != own[name].shape
    ]
