"""An export's record of its LLM's log-probabilities, by which an engine is known to hold it."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hopmm.errors import UserError, first_line
from hopmm.structures import Sample

FORMAT_VERSION = 1
_FILE = 'hopmm_probe.json'
_PLACES, _TOKENS = 8, 20
_QUESTION = 'Is there a pedestrian on the left, and what should the car do?'
_ANSWER = 'Yes. It should slow down and wait at the crossing.'
# 16 bits round so coarsely that an fp32 export is told from its near relatives only in fp32.
_TOLERANCE = {'float32': 0.005, 'bfloat16': 0.1}


@dataclass(frozen=True)
class Probe:
    """A made-up question and answer. At each of its first places, the likeliest next tokens."""

    dtype: str
    """Of the LLM's weights."""
    prompt: list[int]
    answer: list[int]
    tokens: list[list[int]]
    log_probs: list[list[float]]

    @classmethod
    def of(cls, model: Any) -> 'Probe':
        sample = Sample(_QUESTION, references=[_ANSWER], fields=model.example_fields)
        prompt = model.llm.encode(sample, with_answer=True)
        top = model([sample])[:_PLACES].float().log_softmax(-1).topk(_TOKENS)
        dtype = str(model.llm.lm.model.dtype).removeprefix('torch.')
        return cls(dtype, prompt.ids, prompt.answer, top.indices.tolist(), top.values.tolist())

    @classmethod
    def read(cls, folder: str | None) -> 'Probe':
        path = Path(folder or '', _FILE)
        if not folder or not path.is_file():
            raise UserError(
                '--engine-url needs an export that has a probe of its LLM; run: '
                'hopmm export --model THIS --out NEW'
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
        """The ids before each place."""
        return [self.prompt + self.answer[:place] for place in range(len(self.tokens))]

    @property
    def tolerance(self) -> float:
        return _TOLERANCE[self.dtype]

    def distance(self, log_probs: list[list[float]]) -> float:
        """As a share of the spread of its own, so that it also suits a model that is never sure."""
        own, other = (_centred(torch.tensor(each)) for each in (self.log_probs, log_probs))
        return float((other - own).norm() / own.norm())


def _centred(values: Tensor) -> Tensor:
    return values - values.mean(dim=1, keepdim=True)
