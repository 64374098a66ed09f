"""Splits a base's `get_image_features` at the tower's blocks.

The encoder runs it up to the blocks whose outputs are used later. The adapter runs it again with
the blocks replaced by those outputs, so the model does its own merging and reordering.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hopmm.errors import UserError
from hopmm.models.vlm.features import flatten_features
from hopmm.models.vlm.frames import VIDEO_PIXELS

_MERGER = 'merger'  # Part of the names of projector modules that lie inside the tower.
READS_MORE = "its projector reads more than the tower's last blocks"


class Unreachable(UserError):
    """A base whose tower cannot be split off at its blocks."""

    @classmethod
    def of(cls, model: nn.Module, reason: str) -> 'Unreachable':
        return cls(f'the patches of {type(model).__name__} cannot be reached, since {reason}')


@dataclass(frozen=True)
class Tower:
    module: nn.Module
    blocks: nn.ModuleList
    taps: list[int]
    """The blocks whose outputs are used later, in order. The last one outputs the patches."""
    width: int

    @classmethod
    def of(cls, model: Any) -> 'Tower':
        module, config = model.get_encoder('image'), model.config
        lists = [
            child
            for name, child in module.named_modules()
            if isinstance(child, nn.ModuleList) and _MERGER not in name
        ]
        vision = getattr(config, 'vision_config', None)
        width = getattr(vision, 'embed_dim', None) or getattr(vision, 'hidden_size', None)
        if module is model or not lists or not isinstance(width, int):
            raise Unreachable.of(model, 'it has no tower of transformer blocks')
        blocks = max(lists, key=lambda blocks: sum(w.numel() for w in blocks.parameters()))
        layers = getattr(config, 'vision_feature_layer', None) or -1  # 0 is the blocks' input
        layers = [layers] if isinstance(layers, int) else layers
        taps = {layer - 1 if layer > 0 else len(blocks) + layer for layer in layers}
        taps.update(getattr(vision, 'deepstack_visual_indexes', None) or ())
        return cls(module, blocks, sorted(taps), width)

    def mergers(self) -> list[nn.Module]:
        return [child for name, child in self.module.named_children() if _MERGER in name]

    def own_parameters(self) -> list[nn.Parameter]:
        """Returns the parameters that make the patches: the blocks and the embeddings before."""
        ordered, last = list(self.module.parameters()), list(self.blocks.parameters())[-1]
        end = next(index for index, weight in enumerate(ordered) if weight is last)
        merging = {weight for merger in self.mergers() for weight in merger.parameters()}
        return [weight for weight in ordered[: end + 1] if weight not in merging]


def image_features(model: Any, image_inputs: Mapping[str, Tensor]) -> Any:
    """Calls the model's own `get_image_features` with those inputs that it accepts."""
    if VIDEO_PIXELS in image_inputs:
        output = model.base_model.get_video_features(image_inputs[VIDEO_PIXELS], return_dict=True)
        output.pooler_output = list(output.pooler_output)  # the LLM takes them as an image's
        return output
    run = feature_method(model)
    taken = inspect.signature(run).parameters
    return run(**{k: v for k, v in image_inputs.items() if k in taken}, return_dict=True)


def feature_method(model: Any) -> Any:
    for owner in (model.base_model, model):
        if hasattr(owner, 'get_image_features'):
            return owner.get_image_features
    raise UserError(f'{type(model).__name__} cannot be a base: it has no get_image_features')


def hollow_out(module: nn.Module, forward: Callable) -> None:
    """Removes a module's parameters and children, and replaces its `forward`.

    The module itself stays, since transformers finds hidden states by the blocks' class.
    """
    module._modules.clear()
    module._parameters.clear()
    module.forward = forward


class _AllTapped(Exception):
    pass


def tapped_outputs(
    model: Any, blocks: nn.ModuleList, taps: Sequence[int], image_inputs: Mapping[str, Tensor]
) -> list[Tensor]:
    """Returns each tapped block's `(N, D)` output for one frame, and stops after the last."""
    outputs: list[Tensor] = []

    def keep(block: nn.Module, inputs: tuple, output: Any) -> None:
        if not isinstance(output, Tensor):
            raise Unreachable.of(model, "its tower's blocks do not return a tensor")
        outputs.append(output.flatten(0, -2))
        if len(outputs) == len(taps):
            raise _AllTapped

    with ExitStack() as hooks, suppress(_AllTapped):
        hooks.enter_context(blocks[0].register_forward_pre_hook(_contiguous))
        for tap in taps:
            hooks.enter_context(blocks[tap].register_forward_hook(keep))
        image_features(model, image_inputs)
        raise Unreachable.of(model, "its tower's blocks do not all run")
    return outputs


def _contiguous(block: nn.Module, inputs: tuple) -> tuple:
    """Makes transposed patch embeddings contiguous once, or else each norm would copy them."""
    return tuple(each.contiguous() for each in inputs[:1]) + inputs[1:]


class Replay:
    """Empties a tower's blocks, which then return the tensors that `image_features` is given.

    Any other block returns NaN, so a model that needs more than those cannot be silently wrong.
    """

    def __init__(self, tower: Tower) -> None:
        self.taps, self._outputs = tower.taps, dict[int, Tensor]()
        for index, block in enumerate(tower.blocks):
            hollow_out(block, partial(self._output_of, index))

    def image_features(
        self, model: Any, image_inputs: Mapping[str, Tensor], outputs: Sequence[Tensor]
    ) -> Any:
        self._outputs = dict(zip(self.taps, outputs, strict=True))
        try:
            return image_features(model, image_inputs)
        finally:
            self._outputs = {}

    def _output_of(self, index: int, /, hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
        if index in self._outputs:
            return self._outputs[index].reshape(hidden_states.shape)
        return hidden_states.new_full((), torch.nan).expand(hidden_states.shape)


def check_split(
    model: Any, image_inputs: Mapping[str, Tensor], stand_ins: Mapping[str, Tensor]
) -> None:
    """Raises `Unreachable` unless a replay gives the model's own features.

    This empties the tower's blocks, so the model cannot be used afterwards.
    """
    tower, expected = Tower.of(model), flatten_features(image_features(model, image_inputs))[0]
    outputs = tapped_outputs(model, tower.blocks, tower.taps, image_inputs)
    if any(output.shape != (len(outputs[-1]), tower.width) for output in outputs):
        raise Unreachable.of(model, "its tower's blocks differ in size")
    replayed = flatten_features(Replay(tower).image_features(model, stand_ins, outputs))[0]
    if not torch.allclose(replayed, expected, atol=1e-5):
        raise Unreachable.of(model, READS_MORE)
