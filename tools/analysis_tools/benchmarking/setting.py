"""What both sides are given: a model's config, the work, and the hardware."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import cycle, islice
from random import Random
from typing import Any

import numpy as np
import torch
from mmengine.config import Config
from torch import nn

from benchmarking.timing import Stages
from hopmm.config.components import build
from hopmm.datasets.toy import Scene, draw_scene
from hopmm.errors import UserError
from hopmm.models.llms.int4 import without_parameters
from hopmm.models.runtime import build_model
from hopmm.models.true_size import without_weights
from hopmm.registry import MODELS
from hopmm.structures import Frame, Sample

_SCENE = Scene('red', True, 'left')
_LARGE = 2**20


@dataclass(frozen=True)
class Setting:
    """The settings of a benchmark. `rounds` follow one warm-up round, and each has a new clip."""

    cfg: Config
    device: torch.device
    precision: str
    random: bool
    frames: int
    questions: int
    tokens: int
    batch_size: int
    rounds: int

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.precision == 'bf16' else torch.float32

    @property
    def loader_workers(self) -> int:
        return (self.cfg.get('train_dataloader') or {}).get('num_workers', 0)

    def model_cfg(self, **changes: Any) -> dict[str, Any]:
        """Returns the model's config.

        A random LLM has byte tokens, so it gets a short template to keep prompt lengths realistic.
        """
        cfg = {**self.cfg.to_dict()['model'], **changes}
        if cfg.get('base'):
            raise UserError('there is no peer for a `base`; see benchmark_base.py')
        if self.random:
            cfg = without_weights(cfg)
            cfg['llm']['template'] = 'plain'
        return cfg

    def clip(self, number: int) -> list[Sample]:
        """Toy scenes of 1280 x 720. Questions and answers are of about 15 tokens."""
        rng = Random(number)
        pictures = (draw_scene(_SCENE, rng)[0].resize((1280, 720)) for _ in range(self.frames))
        frames = [Frame(np.asarray(picture)) for picture in pictures]
        texts = (text for _, text, _ in cycle(_SCENE.questions()))
        asked = [f'{n}: {text}' for n, text in enumerate(islice(texts, self.questions))]
        answer = 'Yes, and so the car should slow down and then wait at the line.'
        length = 15 if self.random else None
        return [Sample(question[:length], frames, [answer[:length]]) for question in asked]

    def build(self, llm_of: Any = None, **changes: Any) -> Any:
        """Builds an inference model. With `llm_of`, it shares that model's LLM to save memory."""
        with without_parameters(above=_LARGE) if self.random else nullcontext():
            model = build(MODELS, self.model_cfg(**changes), 'model')
        if llm_of is not None:
            model.llm = llm_of.llm
        if self.random:
            fill_randomly(model, {'llm.': self.dtype})
        options = {'for_training': False, 'compile': self.cfg.get('compile')}
        return build_model(model, self.device, self.precision, **options).eval()


def stages_of(model: Any) -> Stages:
    hints = [(hint, method) for hint in model.hints.values() for method in ('extract', 'forward')]
    after = [(part, 'forward') for part in (model.adapter, model.reducer) if part]
    return {
        'encoder': [(model.encoder, 'extract')],
        'hints': hints,
        'fusion': [(model.fusion, 'forward')] if model.fusion else [],
        'adapter': after,
        'llm': [(model.llm.lm, 'forward')],
    }


def fill_randomly(model: nn.Module, dtypes: Mapping[str, torch.dtype]) -> None:
    """Fills the meta-device weights from one pool of noise, as drawing 7B numbers takes minutes."""
    pool, filled = 0.02 * torch.randn(_LARGE + 7), dict[Any, nn.Parameter]()
    for name, weight in list(model.named_parameters(remove_duplicate=False)):
        if weight.is_meta:
            if weight not in filled:
                dtype = next((d for key, d in dtypes.items() if name.startswith(key)), weight.dtype)
                values = torch.empty(weight.numel(), dtype=dtype)
                for part in values.split(len(pool)):
                    part.copy_(pool[: len(part)])
                filled[weight] = nn.Parameter(values.view(weight.shape), weight.requires_grad)
            owner, _, leaf = name.rpartition('.')
            setattr(model.get_submodule(owner), leaf, filled[weight])
