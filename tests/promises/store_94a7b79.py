"""Run by 94a7b79's hopmm, in an empty folder: stores one of everything, with its answers."""

import json
import shutil
from pathlib import Path

from hopmm import HoPInferencer
from hopmm.cli import main
from hopmm.datasets.toy import write_toy_table
from tests.layouts import write_video

CONFIG = """
_base_ = 'hopmm::hop/hop_smolvlm-256m_camvid.py'
precision = 'fp32'
model = dict(max_new_tokens=4, hints=dict(words=dict(type='DETRWords')))
train_cfg = dict(max_iters=4, global_batch_size=2)
val_cfg = None
val_dataloader = None
val_evaluator = None
train_dataloader = dict(num_workers=0, dataset=dict(ann_file='train.jsonl'))
test_dataloader = dict(num_workers=0, dataset=dict(ann_file='test.jsonl'))
test_evaluator = dict(block=1)
optim_wrapper = dict(optimizer=dict(lr=1e-3))
default_hooks = dict(checkpoint=dict(by_epoch=False, interval=2))
"""
QUESTIONS = ['Is it safe to go?', 'What colour is the light?']


def answers_of(model):
    ask, clips = HoPInferencer(model), ['images/test/test-0000.png', 'drive.mp4']
    return [result['answer'] for clip in clips for result in ask(clip, QUESTIONS, max_new_tokens=6)]


if __name__ == '__main__':
    for split in ('train', 'test'):
        write_toy_table(Path(), split, scenes=2)
    write_video(Path('drive.mp4'), frames=30)
    Path('mine.py').write_text(CONFIG)
    Path('study.py').write_text("seeds = [0]\nvariants = dict(mine='mine.py')")
    test = 'test mine.py run --tiny --log-prob --out'
    for command in (
        'train mine.py --tiny --work-dir run',
        'export --model run --out export',
        'quantize --model run --data train.jsonl --samples 2 --group-size 32 --out int4',
        'cache mine.py --tiny --folder cache --data test',
        f'{test} answers.jsonl',
        'study study.py --tiny --work-dir study',
    ):
        assert main(command.split()) == 0, command
    shutil.copy('answers.jsonl', 'answers.json')  # it wrote JSON Lines under either name
    answers = {model: answers_of(model) for model in ('run', 'export', 'int4')}
    Path('expected.json').write_text(json.dumps(answers))
