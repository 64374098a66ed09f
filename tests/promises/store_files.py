"""Run by a released hopmm, in an empty folder: stores one of everything, with its answers."""

import json
import shutil
from pathlib import Path

from hopmm import HoPInferencer
from hopmm.cli import main
from hopmm.datasets.toy import write_toy_table

CONFIG = """
_base_ = 'hopmm::hop/hop_smolvlm-256m_camvid.py'
precision = 'fp32'
model = dict(max_new_tokens=4, hints=dict(words=dict(type='DETRWords')))
train_cfg = dict(max_iters=4, global_batch_size=2)
val_cfg = None
val_dataloader = None
val_evaluator = None
train_dataloader = dict(num_workers=0, dataset=dict(ann_file='toy.jsonl'))
test_dataloader = dict(num_workers=0, dataset=dict(ann_file='toy.jsonl'))
test_evaluator = dict(block=1)
optim_wrapper = dict(optimizer=dict(lr=1e-3))
default_hooks = dict(checkpoint=dict(by_epoch=False, interval=2))
"""
QUESTIONS = ['Is it safe to go?', 'What colour is the light?']


def answers_of(model):
    results = HoPInferencer(model)('images/toy/toy-0000.png', QUESTIONS, max_new_tokens=6)
    return [result['answer'] for result in results]


if __name__ == '__main__':
    write_toy_table(Path(), 'toy', scenes=2)
    Path('mine.py').write_text(CONFIG)
    Path('study.py').write_text("seeds = [0]\nvariants = dict(mine='mine.py')")
    test = 'test mine.py run --tiny --log-prob --out'
    for command in (
        'train mine.py --tiny --work-dir run',
        'export --model run --out export',
        'quantize --model run --data toy.jsonl --samples 2 --group-size 32 --out int4',
        'cache mine.py --tiny --folder cache --data test',
        f'{test} answers.jsonl',
        'study study.py --tiny --work-dir study',
    ):
        assert main(command.split()) == 0, command
    shutil.copy('answers.jsonl', 'answers.json')  # it wrote JSON Lines under either name
    answers = {model: answers_of(model) for model in ('run', 'export', 'int4')}
    Path('expected.json').write_text(json.dumps(answers))
