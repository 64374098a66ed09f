from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from hopmm.errors import UserError
from hopmm.models.llms.prompt import Prompt
from hopmm.structures import Listener, Prediction, Sample, Tokens


class LLM(nn.Module):
    """Owns the prompt, the splicing of frames into it, positions and decoding. In `LLMS`.

    `visual` has one row for each frame of the samples, in order.
    """

    width: int
    max_length: int | None
    """How many positions it has."""

    def tokenize(self, text: str) -> list[int]:
        """A user's text, in which a special token's name is just text."""
        raise NotImplementedError

    def spell(self, ids: Sequence[int]) -> str:
        """A prompt's ids as text, with its special tokens, and `<frame>` for each frame."""
        raise NotImplementedError

    def embed_texts(self, texts: Sequence[str]) -> Tokens:
        raise NotImplementedError

    def encode(self, sample: Sample, with_answer: bool) -> Prompt:
        raise NotImplementedError

    def forward(self, samples: Sequence[Sample], visual: Tokens) -> tuple[Tensor, Tensor]:
        """The logits that predict the answers' tokens, end to end, and those tokens."""
        raise NotImplementedError

    def generate(
        self,
        samples: Sequence[Sample],
        visual: Tokens,
        max_new_tokens: int,
        listener: Listener | None = None,
    ) -> list[Prediction]:
        raise NotImplementedError

    def embed(self, samples: Sequence[Sample], visual: Tokens) -> dict[str, Any]:
        """The arguments of the language model's first pass over the prompts."""
        raise NotImplementedError

    def export(self, folder: Path) -> dict[str, Any]:
        """Writes the folder, and returns the settings that build this LLM beside `pretrained`."""
        raise UserError(f'{type(self).__name__} cannot be exported until it has an `export` method')

    @property
    def layers(self) -> nn.ModuleList:
        """The transformer's blocks, which are sharded and recomputed one by one."""
        lists = (module for module in self.modules() if isinstance(module, nn.ModuleList))
        return next(lists, nn.ModuleList())

    def prepare(self) -> None:
        """Called once the weights are loaded, for changes that need them; perhaps again later."""

    def hold_in(self, dtype: torch.dtype) -> None:
        """Before the weights are loaded. Buffers, such as RoPE's frequencies, stay in fp32."""
        for weight in self.parameters():
            weight.data = weight.data.to(dtype)

    def check_length(self, sample: Sample, prompt: Prompt, new_tokens: int) -> None:
        length = len(prompt.ids) + len(prompt.answer) + new_tokens
        if self.max_length is not None and length > self.max_length:
            answer = f' and max_new_tokens={new_tokens}' if new_tokens else ''
            raise UserError(
                f'{sample.origin}: {length} tokens with its {len(sample.frames)} frame(s){answer}, '
                f'and the LLM takes {self.max_length}; use fewer frames or less text'
            )
