"""Times `hopmm train custom` against `swift sft`, as whole commands with the same LoRA.

ms-swift needs an environment of its own. Both train SmolVLM without tiles, for one epoch in steps
of 16 with activation checkpointing, on one thread. Times are CPU seconds, with the workers'.
"""

import json
import os
import resource
import shutil
import subprocess
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from huggingface_hub import snapshot_download
from PIL import Image

from benchmarking.inputs import smooth_noise, write_rows
from benchmarking.processes import HOPMM
from hopmm.evaluation.tables import as_columns

BASE = 'HuggingFaceTB/SmolVLM-256M-Instruct'
THINGS = ['car', 'cyclist', 'pedestrian', 'traffic sign']
QUESTIONS = [f'Is there a {thing} on the {side}?' for thing in THINGS for side in ('left', 'right')]
# ms-swift's idefics3 template has Idefics3-8B's special tokens. With SmolVLM, the LLM would get one
# of an image's 64 tokens, and learn without seeing it.
SMOLVLM_TOKENS = """
from swift.template import TEMPLATE_MAPPING
from swift.template.templates import idefics3

align = idefics3.align_image_inputs
idefics3.align_image_inputs = lambda *given: align(*given[:3], 49190)
TEMPLATE_MAPPING['idefics3'].prefix = ['<|im_start|>']
"""
DTYPES = {'fp32': 'float32', 'bf16': 'bfloat16'}


def copy_without_tiles(folder: Path) -> Path:
    source = snapshot_download(BASE, allow_patterns=['*.json', '*.safetensors', '*.txt'])
    shutil.copytree(source, folder)
    path = folder / 'preprocessor_config.json'
    path.write_text(json.dumps(json.loads(path.read_text()) | {'do_image_splitting': False}))
    return folder


def write_table(folder: Path, frames: int, questions: int) -> Path:
    """Writes a table in ms-swift's `messages` layout, which hopmm reads too."""
    rows = []
    for number in range(frames):
        image = folder / f'{number}.jpg'
        Image.fromarray(smooth_noise((480, 360), 20, number)).save(image)
        for turn in range(number, number + questions):
            messages = [
                {'role': 'user', 'content': f'<image>{QUESTIONS[turn % len(QUESTIONS)]}'},
                {'role': 'assistant', 'content': 'Yes.' if turn % 3 else 'No.'},
            ]
            rows.append({'messages': messages, 'images': [str(image)]})
    return write_rows(folder / f'{frames}x{questions}.jsonl', rows)


def hopmm_command(args: Namespace, base: Path, table: Path, out: str) -> list:
    options = [f'model.base={base}', f'precision={args.precision}', 'train_cfg.max_epochs=1']
    options += [
        f'train_dataloader.dataset.{key}' for key in (f'ann_file={table}', 'without_share=0')
    ]
    return [
        *HOPMM,
        'train',
        'custom',
        '--no-validate',
        '--work-dir',
        out,
        '--cfg-options',
        *options,
    ]


def swift_command(args: Namespace, base: Path, table: Path, out: str) -> list:
    options = dict(model=base, model_type='idefics3', template='idefics3', dataset=table)
    options |= dict(tuner_type='lora', lora_rank=16, lora_alpha=32, lora_dropout=0.05)
    options |= dict(num_train_epochs=1, gradient_accumulation_steps=16, output_dir=out)
    options |= dict(torch_dtype=DTYPES[args.precision], bf16=args.precision == 'bf16', fp16=False)
    options |= dict(use_cpu=True, use_hf=True, check_model=False, report_to='none')
    if not args.one_image_token:
        options['external_plugins'] = plugin = base.with_name('smolvlm_tokens.py')
        plugin.write_text(SMOLVLM_TOKENS)
    return [args.swift, 'sft', *(f'{w}' for k, v in options.items() for w in (f'--{k}', v))]


def cpu_seconds(command: list) -> float:
    def used() -> float:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    before, alone = used(), {'OMP_NUM_THREADS': '1', 'CUDA_VISIBLE_DEVICES': ''}
    subprocess.run(command, env=os.environ | alone, stdout=sys.stderr, check=True)
    return used() - before


def compare(args: Namespace, folder: Path) -> str:
    base, rows = copy_without_tiles(folder / 'base'), []
    for shape in args.tables:
        frames, questions = map(int, shape.split('x'))
        table = write_table(folder, frames, questions)
        seconds: list[list[float]] = [[], []]
        for _ in range(args.rounds):
            for own, command in zip(seconds, (swift_command, hopmm_command), strict=True):
                with TemporaryDirectory() as out:
                    own.append(cpu_seconds(command(args, base, table, out)))
        swift, hopmm = map(median, seconds)
        rows.append([shape, f'{swift:.1f}', f'{hopmm:.1f}', f'{swift / hopmm:.2f}x'])
    return as_columns([['Frames x questions', 'ms-swift (s)', 'hopmm (s)', 'Speed-up'], *rows])


if __name__ == '__main__':
    parser = ArgumentParser(description=__doc__)
    parser.add_argument('--swift', default='swift', help="ms-swift's command")
    parser.add_argument(
        '--tables',
        nargs='+',
        default=['1x1', '64x1', '40x8'],
        metavar='FRAMESxQUESTIONS',
        help='the sizes of the tables; 1x1 measures the start-up',
    )
    parser.add_argument(
        '--one-image-token', action='store_true', help="leave ms-swift's template as it is shipped"
    )
    parser.add_argument('--precision', choices=DTYPES, default='fp32')
    parser.add_argument('--rounds', type=int, default=1)
    with TemporaryDirectory() as scratch:
        print(compare(parser.parse_args(), Path(scratch)))
