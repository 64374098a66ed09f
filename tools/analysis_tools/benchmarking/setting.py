"""What both sides are given: a model's config, the work, and the hardware."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any

import torch
from mmengine.config import Config
from torch import nn

from benchmarking.inputs import SCENE, toy_frames
from benchmarking.timing import Stages
from benchmarking.true_size import without_weights
from hopmm.config.components import build
from hopmm.errors import UserError
from hopmm.models.pretrained.modules import without_parameters
from hopmm.models.runtime import build_model
from hopmm.models.runtime.precision import choose_precision
from hopmm.registry import MODELS
from hopmm.structures import Frame, Sample
from hopmm.utils.devices import default_device

_LARGE = 2**20


@dataclass
class Setting:
    """The settings of a benchmark. `rounds` follow one warm-up round, and each has a new clip."""

    cfg: Config
    random: bool = False
    frames: int = 1
    questions: int = 1
    tokens: int = 16
    batch_size: int = 1
    rounds: int = 3

    def __post_init__(self) -> None:
        self.device = default_device()
        self.precision = choose_precision(self.cfg.get('precision', 'auto'), self.device)
        self.dtype = torch.bfloat16 if self.precision == 'bf16' else torch.float32
        self.loader_workers = (self.cfg.get('train_dataloader') or {}).get('num_workers', 0)

    def model_cfg(self, **changes: Any) -> dict[str, Any]:
        """Returns the model's config.

        A random LLM has byte tokens, so it gets a short template to keep prompt lengths realistic.
        """
        cfg = {**self.cfg.to_dict()['model'], **changes}
        if self.random:
            cfg = without_weights(cfg)
            if not cfg.get('base'):
                cfg['llm']['template'] = 'plain'
        return cfg

    def clip(self, number: int) -> list[Sample]:
        """Questions about a new clip. They and their answers are of about 15 tokens."""
        frames = [Frame(pixels) for pixels in toy_frames(number, self.frames)]
        texts = (text for _, text, _ in cycle(SCENE.questions()))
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

    def check_for_a_peer(self) -> None:
        if self.cfg.model.get('base'):
            raise UserError('there is no peer for a `base`; see benchmark_base.py')


def visual_stages(model: Any) -> Stages:
    hints = [(hint, method) for hint in model.hints.values() for method in ('extract', 'forward')]
    return {
        'encoder': [(model.encoder, 'extract')],
        'hints': hints,
        'fusion': [(model.fusion, 'forward')] if model.fusion else [],
        'adapter': [(part, 'forward') for part in (model.adapter, model.reducer) if part],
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
