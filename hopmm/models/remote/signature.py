"""Log-probabilities saved with an export, to check that an engine serves the same LLM."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hopmm.errors import UserError, first_line
from hopmm.structures import Sample

FORMAT_VERSION = 1
_FILE = 'hopmm_probe.json'
_POSITIONS, _TOKENS = 8, 20
_QUESTION = 'Is there a pedestrian on the left, and what should the car do?'
_ANSWER = 'Yes. It should slow down and wait at the crossing.'
_LEAST_TOLERANCE = {torch.float32: 0.005, torch.bfloat16: 0.1}
_MARGIN = 3  # times the model's own rounding noise


@dataclass(frozen=True)
class Signature:
    """A made-up question and answer, with the likeliest tokens at the answer's first positions."""

    dtype: str
    """The dtype of the LLM's weights."""
    prompt: list[int]
    answer: list[int]
    tokens: list[list[int]]
    log_probs: list[list[float]]
    tolerance: float
    """The `distance` that another implementation's rounding may cause."""

    @classmethod
    def of(cls, model: Any, fields: Mapping[str, Any]) -> 'Signature':
        sample = Sample(_QUESTION, references=[_ANSWER], fields=fields)
        prompt, lm = model.llm.encode(sample, with_answer=True), model.llm.lm.model

        def predict() -> Tensor:
            return model([sample])[:_POSITIONS].float().log_softmax(-1)

        log_probs, tokens = predict().topk(_TOKENS)
        # To measure rounding noise, change the input's last bit, which alters all later rounding.
        nudge = 1 + torch.finfo(lm.dtype).eps
        with lm.get_input_embeddings().register_forward_hook(lambda *call: call[-1] * nudge):
            noise = _distance(log_probs, predict().gather(1, tokens))
        tolerance = max(_LEAST_TOLERANCE[lm.dtype], _MARGIN * noise)
        dtype = str(lm.dtype).removeprefix('torch.')
        return cls(dtype, prompt.ids, prompt.answer, tokens.tolist(), log_probs.tolist(), tolerance)

    @classmethod
    def read(cls, folder: str | None) -> 'Signature':
        path = Path(folder or '', _FILE)
        if not folder or not path.is_file():
            raise UserError(
                '--engine-url needs an export that has a probe of its LLM; run: '
                'hopmm export --model THIS --dtype bf16 --out NEW'
            )
        try:
            stored = json.loads(path.read_bytes())
            if (version := stored.pop('format_version')) != FORMAT_VERSION:
                raise UserError(f'{path} has format version {version}; upgrade hopmm')
            return cls(**stored)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise UserError(f'{path} is damaged: {first_line(error)}') from error

    def write(self, folder: str) -> None:
        text = json.dumps({'format_version': FORMAT_VERSION, **asdict(self)})
        Path(folder, _FILE).write_text(text, encoding='utf-8')

    @property
    def prefixes(self) -> list[list[int]]:
        """The token ids before each probed position."""
        return [self.prompt + self.answer[:length] for length in range(len(self.tokens))]

    def distance(self, log_probs: list[list[float]]) -> float:
        return _distance(torch.tensor(self.log_probs), torch.tensor(log_probs))


def _distance(own: Tensor, other: Tensor) -> float:
    """Returns the difference relative to `own`'s spread, which also suits flat distributions."""
    own, other = (values - values.mean(dim=1, keepdim=True) for values in (own, other))
    return float((other - own).norm() / own.norm())
