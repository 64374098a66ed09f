"""Shows a dataset's samples as the model receives them."""

from pathlib import Path

import torch
from mmengine.config import Config

from hopmm.config.components import build
from hopmm.datasets.building import build_dataset
from hopmm.datasets.dataset import use_sampling
from hopmm.errors import UserError
from hopmm.models import HoP
from hopmm.readers import Problem
from hopmm.registry import MODELS
from hopmm.structures import Sample
from hopmm.utils.files import atomic_path
from hopmm.visualization.pictures import contact_sheet, label_of


def browse(cfg: Config, phase: str, folder: Path, start: int, number: int) -> str:
    """Saves each sample's frames as the encoder sees them, and lists the prompts.

    No weights are loaded.

    Args:
        cfg: The config whose dataset and model are used.
        phase: The dataloader to read: `train`, `val` or `test`.
        folder: The folder for the pictures, which are named `PHASE_INDEX.png`.
        start: The index of the first sample.
        number: How many samples to show.

    Returns:
        Text with each sample's origin, picture path, prompt and answer.
    """
    if cfg.get(f'{phase}_dataloader') is None:
        raise UserError(f'{cfg.filename}: the config has no `{phase}_dataloader`')
    dataset = build_dataset(cfg, phase)
    if not 0 <= start < len(dataset):
        raise UserError(f'--start {start}: the data set has {len(dataset)} samples')
    with torch.device('meta'):
        model = build(MODELS, cfg.model, 'model', HoP)
    use_sampling(dataset, model.video)
    indices = range(len(dataset))[start : start + number]
    return '\n\n'.join(_show(dataset[i], model, folder / f'{phase}_{i}.png') for i in indices)


def _show(sample: Sample | Problem, model: HoP, path: Path) -> str:
    if isinstance(sample, Problem):
        return f'Skipped {sample}'
    lines = [f'# {sample.origin}']
    if sample.frames:
        pictures = [model.encoder.view.render(frame) for frame in sample.frames]
        labels = [f'{n}  {label_of(frame)}' for n, frame in enumerate(sample.frames, start=1)]
        with atomic_path(path) as draft:
            contact_sheet(pictures, labels).save(draft, format='PNG')
        lines.append(f'Frames: {path}')
    prompt = model.llm.encode(sample, with_answer=bool(sample.references))
    lines.append(f'Prompt: {model.llm.decode_prompt(prompt.ids)!r}')
    if prompt.answer:
        lines.append(f'Answer: {model.llm.decode_prompt(prompt.answer)!r}')
    return '\n'.join(lines)
