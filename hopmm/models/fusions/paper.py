"""The paper's five fusions. P is the visual tokens, H1..Hn the hints, CA(x, y) attention from x."""

from collections.abc import Mapping
from dataclasses import replace

from torch import Tensor, nn

from hopmm.models.fusions.attention import CrossAttention
from hopmm.models.fusions.base import Fusion
from hopmm.registry import FUSIONS
from hopmm.structures import Tokens


@FUSIONS.register_module()
class Concatenation(Fusion):
    """[P, H1, ..., Hn]"""

    appends_tokens = True

    def fuse(self, visual: Tokens, hints: Mapping[str, Tokens]) -> Tokens:
        return Tokens.join([visual, *hints.values()])


class AttentionFusion(Fusion):
    """P plus an update that starts at zero. See `CrossAttention` for `balance`."""

    def __init__(
        self,
        visual_width: int,
        hint_widths: Mapping[str, int],
        num_heads: int = 16,
        balance: bool = False,
    ) -> None:
        super().__init__(visual_width, hint_widths)
        self.layers = nn.ModuleDict(
            {
                name: CrossAttention(visual_width, num_heads, balance, zero_output=is_last)
                for name, is_last in self.plan_layers(list(hint_widths)).items()
            }
        )

    def plan_layers(self, hint_names: list[str]) -> dict[str, bool]:
        """Each attention layer's name, and whether its output is added to P."""
        raise NotImplementedError

    def update(self, visual: Tokens, hints: Mapping[str, Tokens]) -> Tensor:
        raise NotImplementedError

    def fuse(self, visual: Tokens, hints: Mapping[str, Tokens]) -> Tokens:
        return replace(visual, values=visual.values + self.update(visual, hints))


@FUSIONS.register_module()
class JointCrossAttention(AttentionFusion):
    """P + CA(P, [P, H1, ..., Hn]), the paper's choice."""

    def plan_layers(self, hint_names: list[str]) -> dict[str, bool]:
        return {'joint': True}

    def update(self, visual: Tokens, hints: Mapping[str, Tokens]) -> Tensor:
        return self.layers['joint'](visual.values, [visual, *hints.values()])


@FUSIONS.register_module()
class SelfCrossAttention(AttentionFusion):
    """P + CA(CA(P, P), [H1, ..., Hn])"""

    needs_hints = True

    def plan_layers(self, hint_names: list[str]) -> dict[str, bool]:
        return {'self': False, 'cross': True}

    def update(self, visual: Tokens, hints: Mapping[str, Tokens]) -> Tensor:
        return self.layers['cross'](self.layers['self'](visual.values, [visual]), hints.values())


class LayerPerHintFusion(AttentionFusion):
    """With `attend_to_visual`, each layer attends to [P, Hi], as the paper's GFLOPs imply."""

    needs_hints = True

    def __init__(
        self,
        visual_width: int,
        hint_widths: Mapping[str, int],
        num_heads: int = 16,
        balance: bool = False,
        attend_to_visual: bool = False,
    ) -> None:
        super().__init__(visual_width, hint_widths, num_heads, balance)
        self.attend_to_visual = attend_to_visual

    def attend(self, name: str, queries: Tensor, visual: Tokens, hint: Tokens) -> Tensor:
        return self.layers[name](queries, [visual, hint] if self.attend_to_visual else [hint])


@FUSIONS.register_module()
class ParallelCrossAttention(LayerPerHintFusion):
    """P + CA(P, H1) + ... + CA(P, Hn)"""

    def plan_layers(self, hint_names: list[str]) -> dict[str, bool]:
        return dict.fromkeys(hint_names, True)

    def update(self, visual: Tokens, hints: Mapping[str, Tokens]) -> Tensor:
        first, *rest = (self.attend(name, visual.values, visual, hints[name]) for name in hints)
        return sum(rest, start=first)


@FUSIONS.register_module()
class SequentialCrossAttention(LayerPerHintFusion):
    """P + CA(... CA(CA(P, H1), H2) ..., Hn)"""

    def plan_layers(self, hint_names: list[str]) -> dict[str, bool]:
        return {name: name == hint_names[-1] for name in hint_names}

    def update(self, visual: Tokens, hints: Mapping[str, Tokens]) -> Tensor:
        queries = visual.values
        for name, hint in hints.items():
            queries = self.attend(name, queries, visual, hint)
        return queries
