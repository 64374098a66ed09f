from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import CLIPTextConfig, CLIPTextModel

from hopmm.models.hints.base import Hint
from hopmm.models.llms.templates import build_byte_tokenizer
from hopmm.models.pretrained.hub import CLIP, read_architecture, read_tokenizer
from hopmm.models.pretrained.modules import Backbone
from hopmm.models.pretrained.weights import VLM_PARTS
from hopmm.registry import HINTS
from hopmm.structures import Context, Features, Tokens
from hopmm.structures.tokens import to_device

_CLIP_LAYOUTS = ({'text_model.': 'text_model.'}, {'': 'text_model.'})


@HINTS.register_module()
class LLMQuestion(Hint):
    """The Question hint from the LLM: its input embeddings of the question's tokens.

    Args:
        text_width: The width of the LLM's embeddings. Injected.
    """

    reads = ('question_embeddings',)

    def __init__(self, text_width: int) -> None:
        super().__init__()
        self.out_width = text_width

    def forward(self, features: Features, context: Context) -> Tokens:
        return context.question_embeddings


@HINTS.register_module()
class CLIPQuestion(Hint):
    """The Question hint from the last layer of CLIP's frozen text encoder.

    A question that exceeds CLIP's context length is encoded in chunks.

    Args:
        pretrained: A hub name or a local folder. None gives random weights, and needs
            `architecture`.
        architecture: A dict of the model's transformers config, or the name of a model that has
            that config. By default, the config of `pretrained`.
    """

    reads = ('questions',)

    def __init__(
        self, pretrained: str | None = CLIP, architecture: Mapping | str | None = None
    ) -> None:
        super().__init__()
        settings = read_architecture(pretrained, architecture, 'text_config', ('clip',))
        config = CLIPTextConfig(**settings)
        self.teacher = Backbone(
            CLIPTextModel, config, pretrained, _CLIP_LAYOUTS, ['position_ids'], others=VLM_PARTS
        )
        self.tokenizer = read_tokenizer(pretrained) if pretrained else build_byte_tokenizer()
        self.room = config.max_position_embeddings - 2  # without BOS and EOS
        self.out_width = config.hidden_size

    def extract(self, context: Context) -> Features:
        rows = [self._encode(question, context.device) for question in context.questions]
        masks = [row.new_ones(len(row), dtype=torch.bool) for row in rows]
        return {'words': pad_sequence(rows, True), 'mask': pad_sequence(masks, True)}

    def forward(self, features: Features, context: Context) -> Tokens:
        return Tokens(features['words'], features['mask'])

    def _encode(self, question: str, device: torch.device) -> Tensor:
        words = self.tokenizer.encode(
            question, add_special_tokens=False, split_special_tokens=True, verbose=False
        )
        start, end = self.tokenizer.bos_token_id, self.tokenizer.eos_token_id
        pieces = (
            to_device([[start, *words[first : first + self.room], end]], device)
            for first in range(0, len(words) or 1, self.room)
        )
        return torch.cat([self.teacher(input_ids=ids).last_hidden_state[0] for ids in pieces])
