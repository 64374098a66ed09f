"""The paper's five fusions.

P is the visual tokens, H1 to Hn are the hints, and `CA(x, y)` is one layer of cross-attention with
queries from x, and keys and values from y.
"""

from collections.abc import Mapping
from dataclasses import replace

from torch import Tensor, nn

from hopmm.models.fusions.base import CrossAttention, Fusion
from hopmm.registry import FUSIONS
from hopmm.structures import Tokens


@FUSIONS.register_module()
class Concatenation(Fusion):
    """Appends the hints to the visual tokens P: `[P, H1, ..., Hn]`. All of them reach the LLM.

    Args:
        visual_width: The width of the encoder's tokens. Injected.
        hint_widths: The width of each fused hint, by name. Injected.
    """

    appends_tokens = True

    def fuse(self, visual: Tokens, hints: Mapping[str, Tokens]) -> Tokens:
        return Tokens.join([visual, *hints.values()])


class AttentionFusion(Fusion):
    """The base class of fusions that add an attention update to the visual tokens P.

    The update starts at zero, so an untrained model answers as its base does. Implement
    `plan_layers` and `update`.

    Args:
        visual_width: The width of the encoder's tokens. Injected.
        hint_widths: The width of each fused hint, by name. Injected.
        num_heads: The number of attention heads. It must divide `visual_width`.
        balance: Whether the visual tokens and each hint start with an equal share of the attention,
            however many tokens they have.
    """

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
        """Maps each attention layer's name to whether its output is added to P, and starts at 0."""
        raise NotImplementedError

    def update(self, visual: Tokens, hints: Mapping[str, Tokens]) -> Tensor:
        """Returns the `(F, T, D)` residual that is added to the visual tokens."""
        raise NotImplementedError

    def fuse(self, visual: Tokens, hints: Mapping[str, Tokens]) -> Tokens:
        return replace(visual, values=visual.values + self.update(visual, hints))


@FUSIONS.register_module()
class JointCrossAttention(AttentionFusion):
    """The paper's choice of fusion: `P + CA(P, [P, H1, ..., Hn])`.

    In one layer, the visual tokens P attend to themselves and to all hints.

    Args:
        visual_width: The width of the encoder's tokens. Injected.
        hint_widths: The width of each fused hint, by name. Injected.
        num_heads: The number of attention heads. It must divide `visual_width`.
        balance: Whether the visual tokens and each hint start with an equal share of the attention,
            however many tokens they have.
    """

    def plan_layers(self, hint_names: list[str]) -> dict[str, bool]:
        return {'joint': True}

    def update(self, visual: Tokens, hints: Mapping[str, Tokens]) -> Tensor:
        return self.layers['joint'](visual.values, [visual, *hints.values()])


@FUSIONS.register_module()
class SelfCrossAttention(AttentionFusion):
    """Self-attention, then cross-attention to all hints: `P + CA(CA(P, P), [H1, ..., Hn])`.

    Args:
        visual_width: The width of the encoder's tokens. Injected.
        hint_widths: The width of each fused hint, by name. Injected.
        num_heads: The number of attention heads. It must divide `visual_width`.
        balance: Whether each hint starts with an equal share of the attention, however many tokens
            it has.
    """

    needs_hints = True

    def plan_layers(self, hint_names: list[str]) -> dict[str, bool]:
        return {'self': False, 'cross': True}

    def update(self, visual: Tokens, hints: Mapping[str, Tokens]) -> Tensor:
        return self.layers['cross'](self.layers['self'](visual.values, [visual]), hints.values())


class LayerPerHintFusion(AttentionFusion):
    """The base class of fusions with one attention layer for each hint.

    Args:
        visual_width: The width of the encoder's tokens. Injected.
        hint_widths: The width of each fused hint, by name. Injected.
        num_heads: The number of attention heads. It must divide `visual_width`.
        balance: With `attend_to_visual`, whether P and the hint start with equal attention.
        attend_to_visual: Whether each layer attends to `[P, Hi]` instead of `Hi` alone. The GFLOPs
            that the paper reports imply this form.
    """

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
    """Sums one cross-attention layer for each hint: `P + CA(P, H1) + ... + CA(P, Hn)`.

    Args:
        visual_width: The width of the encoder's tokens. Injected.
        hint_widths: The width of each fused hint, by name. Injected.
        num_heads: The number of attention heads. It must divide `visual_width`.
        balance: With `attend_to_visual`, whether P and the hint start with equal attention.
        attend_to_visual: Whether each layer attends to `[P, Hi]` instead of `Hi` alone. The GFLOPs
            that the paper reports imply this form.
    """

    def plan_layers(self, hint_names: list[str]) -> dict[str, bool]:
        return dict.fromkeys(hint_names, True)

    def update(self, visual: Tokens, hints: Mapping[str, Tokens]) -> Tensor:
        first, *rest = (self.attend(name, visual.values, visual, hints[name]) for name in hints)
        return sum(rest, start=first)


@FUSIONS.register_module()
class SequentialCrossAttention(LayerPerHintFusion):
    """Chains one cross-attention layer for each hint: `P + CA(... CA(CA(P, H1), H2) ..., Hn)`.

    Args:
        visual_width: The width of the encoder's tokens. Injected.
        hint_widths: The width of each fused hint, by name. Injected.
        num_heads: The number of attention heads. It must divide `visual_width`.
        balance: With `attend_to_visual`, whether P and the hint start with equal attention.
        attend_to_visual: Whether each layer attends to `[P, Hi]` instead of `Hi` alone. The GFLOPs
            that the paper reports imply this form.
    """

    def plan_layers(self, hint_names: list[str]) -> dict[str, bool]:
        return {name: name == hint_names[-1] for name in hint_names}

    def update(self, visual: Tokens, hints: Mapping[str, Tokens]) -> Tensor:
        queries = visual.values
        for name, hint in hints.items():
            queries = self.attend(name, queries, visual, hint)
        return queries
