"""Cuts a whole VLM into parts. Each keeps the model's class, so the model's own code runs it."""

import hashlib
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from hopmm.errors import UserError
from hopmm.models.pretrained.modules import Backbone, Pretrained, architecture_of
from hopmm.models.vlm.base import Base

_VALUES_AT_ONCE = 2**22


class BasePart(Backbone):
    """Holds the model of `base`, without the modules that `cut` removes.

    Args:
        base: The VLM to take a part of.
        cut: A function that prunes the whole model in place, and sets which parameters train.
        is_most: Whether the part is most of the model. If so, the whole model is loaded directly
            in the part's dtype.
        **options: Further arguments of `from_pretrained`.
    """

    def __init__(
        self, base: Base, cut: Callable[[Any], None], is_most: bool = False, **options: Any
    ) -> None:
        model = base.build(**options)
        cut(model)
        Pretrained.__init__(self, model, base.source)  # Backbone.__init__ would build a model
        self.base, self.cut, self.is_most, self.load_options = base, cut, is_most, options
        self._architecture = architecture_of(base.config)

    def load(self, as_stored: bool = False) -> None:
        if self.source is None or self.fingerprint is not None:
            return
        dtype = next(self.model.parameters()).dtype
        model = self.base.load(
            dtype if self.is_most and not as_stored else None, **self.load_options
        )
        self.cut(model)
        for weight in () if as_stored else model.parameters():
            # A copy, since a mapped file may change on the disk while the model runs.
            weight.data = weight.data.to(weight.dtype if self.is_most else dtype, copy=True)
        self.fingerprint = _fingerprint(w for n, w in model.named_parameters() if '.lora_' not in n)
        self.model = model.train(self.training)


def _fingerprint(weights: Iterator[Tensor]) -> str:
    """A hash of how often each bf16 value occurs.

    It stays the same when an export rounds the weights, or transformers renames or fuses them.
    """
    counts = torch.zeros(2**16, dtype=torch.long)
    for weight in weights:
        for values in weight.detach().reshape(-1).split(_VALUES_AT_ONCE):
            counts += values.bfloat16().view(torch.uint16).int().bincount(minlength=len(counts))
    return hashlib.sha256(counts.numpy().data).hexdigest()


def language_modules(model: Any) -> list[nn.Module]:
    decoder = model.get_decoder()
    if decoder in (model, model.base_model):
        raise UserError(f'{type(model).__name__} has no language model that transformers can name')
    return [decoder, model.get_output_embeddings()]


def keep_only(model: nn.Module, kept: Collection[nn.Module]) -> None:
    """Removes all modules and parameters outside `kept`, except the containers that hold them."""
    for name, _ in list(model.named_parameters(recurse=False)):
        setattr(model, name, None)
    for name, child in list(model.named_children()):
        if child in kept:
            continue
        if any(module in kept for module in child.modules()):
            keep_only(child, kept)
        else:
            setattr(model, name, None)


def keep_image_side(model: Any) -> None:
    """Removes the language model and any audio modules, which leaves the tower and projector."""
    language = language_modules(model)
    for parent in list(model.modules()):
        for name, child in list(parent.named_children()):
            if child in language or 'audio' in name:
                setattr(parent, name, None)


def graph_anchor(module: nn.Module) -> Tensor | int:
    """Returns a zero that depends on every trainable parameter.

    DDP hangs if a parameter gets no gradient, and the parameters that a base uses may depend on
    the frame.
    """
    if not torch.is_grad_enabled():
        return 0
    return 0 * sum(w[(0,) * w.ndim] for w in module.parameters() if w.requires_grad)
