"""Show a config's samples as its model gets them: the frames in the encoder's view, and the prompt.

No weights are loaded.
"""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

import torch

from hopmm.cli import run_command
from hopmm.cli.options import add_config_arguments, read_config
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


def run(args: Namespace) -> str:
    cfg, phase, start = read_config(args), args.phase, args.start
    if cfg.get(f'{phase}_dataloader') is None:
        raise UserError(f'{cfg.filename}: the config has no `{phase}_dataloader`')
    dataset = build_dataset(cfg, phase)
    if not 0 <= start < len(dataset):
        raise UserError(f'--start {start}: the data set has {len(dataset)} samples')
    with torch.device('meta'):
        model = build(MODELS, cfg.model, 'model', HoP)
    use_sampling(dataset, model.video)
    indices = range(len(dataset))[start : start + args.number]
    shown = (show(dataset[i], model, args.output_dir / f'{phase}_{i}.png') for i in indices)
    return '\n\n'.join(shown)


def show(sample: Sample | Problem, model: HoP, path: Path) -> str:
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


if __name__ == '__main__':
    parser = ArgumentParser(description=__doc__)
    add_config_arguments(parser)
    parser.add_argument('--phase', choices=['train', 'val', 'test'], default='train')
    parser.add_argument('-o', '--output-dir', type=Path, default=Path('work_dirs', 'browse'))
    parser.add_argument('-n', '--number', type=int, default=8, help='the number of samples to show')
    parser.add_argument('--start', type=int, default=0, help='the index of the first sample')
    parser.set_defaults(run=run, work_dir=None)
    sys.exit(run_command(parser.parse_args()))
