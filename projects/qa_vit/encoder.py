from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from hopmm import UserError
from hopmm.models import CLIPEncoder
from hopmm.registry import MODELS
from hopmm.structures import Context, Features, Tokens


@MODELS.register_module()
class QAViTEncoder(CLIPEncoder):
    """A frozen CLIP whose upper attention layers also see the question, through gates.

    Args:
        text_width: The LLM's width, which is injected.
        share: The fraction of the layers up to `layer`, counted from the top, that get a gate.
        **options: The arguments of `CLIPEncoder`.
    """

    reads = ('frames', 'question_embeddings')

    def __init__(self, text_width: int, share: float = 0.5, **options: Any) -> None:
        super().__init__(**options)
        if not 0 < share <= 1:
            raise UserError(f'share must be above 0 and up to 1, not {share}')
        depth = self.layer % (self.tower.model.config.num_hidden_layers + 1)
        self.upper = range(int(depth * (1 - share)), depth)
        self.gates = nn.ModuleList(QuestionGate(text_width, self.out_width) for _ in self.upper)

    def extract(self, context: Context) -> Features:
        """Returns the hidden states below the first gate, which do not depend on the question."""
        return {'lower': self.hidden_states(context)[self.upper.start]}

    def forward(self, features: Features, context: Context) -> Tokens:
        layers = next(m for m in self.tower.model.modules() if isinstance(m, nn.ModuleList))
        tokens = features['lower']
        for number, gate in zip(self.upper, self.gates, strict=True):
            tokens = gate(layers[number], tokens, context.question_embeddings)
        return super().forward({'patches': tokens[:, 1:]}, context)  # without CLS


class QuestionGate(nn.Module):
    """Runs one of CLIP's layers, plus a gated second attention to the patches and the question."""

    def __init__(self, text_width: int, width: int) -> None:
        super().__init__()
        self.embed = nn.Sequential(nn.Linear(text_width, width), nn.GELU(), nn.Linear(width, width))
        self.output = nn.Linear(width, width)
        self.opening = nn.Parameter(torch.zeros(1))  # zero, so an untrained model is plain CLIP

    def forward(self, layer: Any, tokens: Tensor, question: Tokens) -> Tensor:
        attention, patches = layer.self_attn, Tokens.dense(layer.layer_norm1(tokens))
        words = layer.layer_norm1(self.embed(question.values.to(self.opening.dtype)))
        both = Tokens.join([patches, Tokens(words, question.mask)])

        def heads(projection: nn.Module, source: Tokens) -> Tensor:
            return projection(source.values).unflatten(-1, (-1, attention.head_dim)).transpose(1, 2)

        query = heads(attention.q_proj, patches)
        key, value = heads(attention.k_proj, both), heads(attention.v_proj, both)

        def attend(count: int) -> Tensor:
            seen = key[:, :, :count], value[:, :, :count], both.mask[:, None, None, :count]
            return scaled_dot_product_attention(query, *seen).transpose(1, 2).flatten(2)

        tokens = tokens + attention.out_proj(attend(tokens.shape[1]))
        tokens = tokens + self.opening.tanh() * self.output(attend(key.shape[2]))
        return tokens + layer.mlp(layer.layer_norm2(tokens))
