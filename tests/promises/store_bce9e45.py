"""Run by bce9e45's hopmm, in an empty folder: stores what that release added, with its answers.

The arguments are the flags of a judge.
"""

import csv
import json
import os
import shutil
import signal
import sys
from contextlib import contextmanager, redirect_stdout
from io import StringIO
from pathlib import Path
from unittest.mock import patch

import transformers

from hopmm import HoPInferencer
from hopmm.cli import main
from hopmm.datasets.toy import write_toy_table
from hopmm.models import HoP
from tests.bases import save_base
from tests.layouts import write_camvid, write_video

# The learning rate is large enough for a few steps to change the answers.
QUICK = """
precision = 'fp32'
train_cfg = dict(max_iters={steps}, val_interval=2, global_batch_size=2)
optim_wrapper = dict(optimizer=dict(lr=1e-2))
train_dataloader = dict(num_workers=0)
test_dataloader = dict(num_workers=0)
"""
ON_THE_TABLE = """
train_dataloader['dataset'] = dict(_delete_=True, type='QADataset', ann_file='train.jsonl')
val_cfg = val_dataloader = val_evaluator = None
"""
CUSTOM = """
model = dict(base='qwen3_vl', max_new_tokens=4)
val_dataloader = dict(num_workers=0)
"""
BASE = """
model = dict(
    base='smolvlm', llm=dict(lora=None), video=dict(_delete_=True, fps=1, max_frames=3),
    hints=dict(question=dict(type='LLMQuestion')), fusion=dict(type='JointCrossAttention'))
"""
SCENE = """
_sources = dict(own=dict(type='ColumnFindings'))
model = dict(frame_label='{number}:', hints=dict(scene=dict(sources=_sources, max_tokens=600)))
"""
HEAD = "del train_cfg['global_batch_size']"  # mmengine's loop has none
EVERY_STEP = 'default_hooks = dict(checkpoint=dict(interval=1))'
EFFICIENT = """
model = dict(hints=dict(affinity=dict(pretrained='affinity'), semantic=dict(pretrained='semantic')))
"""
# Each run's base config and its changes. The heads come before the model that uses them.
TINY_RUNS = {
    'affinity': ('efficient_hop/affinity_smolvlm-256m_camvid', HEAD),
    'semantic': ('efficient_hop/semantic_smolvlm-256m_camvid', HEAD),
    'efficient': ('efficient_hop/efficient-hop_smolvlm-256m_camvid', ON_THE_TABLE + EFFICIENT),
    'llava': ('hop/hop_llava-1.5-7b_lingoqa', ON_THE_TABLE),
    'qwen': ('hop/hop-lora_qwen3-vl-2b_custom', ON_THE_TABLE + EVERY_STEP),
    'scene': ('hop_scene/hop-scene_custom', ON_THE_TABLE + SCENE),
}
VIDEO_PIXELS = dict(shortest_edge=32**2, longest_edge=128**2)
HEADS = ['affinity', 'semantic']
MODELS = ['base', 'llava', 'qwen', 'scene', 'efficient', 'custom/iter_6', 'custom/best']
MODELS += ['export', 'export_of_scene', 'export_of_qwen', 'plain']

# Not in one case, and not all with a final stop: a stored model scores them as they are written.
CHOICES = {'light': ['Red.', 'Green.'], 'car': ['Yes.', 'No.'], 'pedestrian': ['left', 'Right.']}
FINDINGS = [
    dict(label='road', box=[0, 0.5, 1, 1]),
    dict(label='car', box=[0.4, 0.5, 0.6, 0.8], track=1, attributes=['braking']),
    dict(label='car', box=[0.8, 0.5, 0.9, 0.55]),
    dict(label='pedestrian', box=[0, 0.4, 0.1, 0.9], distance=6.5),
    dict(label='traffic light', box=[0.6, 0.1, 0.7, 0.3], attributes=['red']),
]
APPROACH = [
    dict(label='bus', box=[0.1, 0.3, 0.3 + n / 20, 0.7], track=2, time=n / 2, distance=30 - 2 * n)
    for n in range(13)
]

TEST_WITH_CHOICES = ['test', 'custom.py', 'custom/iter_6', '--log-prob']
TEST_WITH_CHOICES += ['--cfg-options', 'test_cfg.choices=True', '--out']
TEST_QWEN = ['test', 'qwen.py', 'qwen', '--tiny', '--out', 'qwen.jsonl', '--cfg-options']
TEST_QWEN += ['model.max_new_tokens=4', 'test_cfg.choices=False']
SCORE = ['score', 'chosen.jsonl', '--references', 'data/custom/test.csv', '--json']
# Each job's model and flags. `pretrained` uses a config, and no checkpoint.
LABEL_JOBS = {
    'choices': ['--model', 'custom/iter_6', '--choices', 'Yes.', 'no'],
    'free': ['--model', 'llava', '--max-new-tokens', '4'],
    'pretrained': ['--model', 'custom.py', '--choices', 'Yes.', 'no'],
}


def label_command(job, out):
    questions = ['-q', 'Is the road wet?', '-q', 'Is it dark?']
    pace = ['--batch-size', '2', '--workers', '0']
    return ['label', 'videos', *questions, *LABEL_JOBS[job], *pace, '--out', out]


def answers_of(model):
    """Free answers and choices, each about an image and about a video."""
    # A plain export stores no precision, and bf16's noise would hide a small change.
    with patch('torch.cpu._is_avx512_bf16_supported', lambda: False):
        ask, answers = HoPInferencer(model, device='cpu'), {'free': [], 'choices': []}
    for clip, findings in (('images/test/test-0000.png', FINDINGS), ('videos/a.mp4', APPROACH)):
        options = dict(max_new_tokens=4, fields=dict(findings=findings))
        for kind, choices in (('free', None), ('choices', ['Yes.', 'no', 'Not sure.'])):
            answers[kind] += map(dict, ask(clip, 'Is it safe to go?', choices=choices, **options))
    return answers


def run(*words, status=0):
    with redirect_stdout(StringIO()) as printed:
        assert main(words) == status, words
    return printed.getvalue()


@contextmanager
def signalled(kind, in_pass):
    """Sends this process the signal during that forward pass."""
    passes, forward = iter(range(1, sys.maxsize)), HoP.forward

    def counting(*args, **options):
        if next(passes) == in_pass:
            signal.raise_signal(kind)
        return forward(*args, **options)

    with patch.object(HoP, 'forward', counting):
        yield


def write_tables():
    Path('data/custom').mkdir(parents=True)
    for split, scenes in (('train', 40), ('test', 2)):
        table = write_toy_table(Path(), split, scenes)
        rows = [json.loads(line) for line in table.read_text().splitlines()]
        table.write_text(''.join(json.dumps(row | {'findings': FINDINGS}) + '\n' for row in rows))
        with open(f'data/custom/{split}.csv', 'w', newline='') as file:
            writer = csv.DictWriter(file, [*rows[0], 'drive', 'choices'])
            writer.writeheader()
            for number, row in enumerate(rows):
                row.update(images=f'../../{row["images"][0]}', drive=f'{split}{number // 24}')
                writer.writerow(row | {'choices': '; '.join(CHOICES[row['tag']])})


def write_config(name, base, changes, steps=2):
    text = f"_base_ = 'hopmm::{base}.py'" + QUICK.format(steps=steps) + changes
    Path(f'{name}.py').write_text(text)


def train():
    for name, (base, changes) in TINY_RUNS.items():
        write_config(name, base, changes)
        run('train', f'{name}.py', '--tiny', '--no-validate', '--work-dir', name)
    write_config('base', 'baselines/custom', ON_THE_TABLE + BASE)
    write_config('custom', 'baselines/custom', CUSTOM, steps=6)
    for name in ('base', 'custom'):
        run('train', f'{name}.py', '--work-dir', name)
    with signalled(signal.SIGTERM, in_pass=7):
        run('train', 'custom.py', '--work-dir', 'stopped', status=143)


def label():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    for job in LABEL_JOBS:
        run(*label_command(job, f'{job}.csv'))
        shutil.copy(f'{job}.csv', f'{job}_expected.csv')
        with signalled(signal.SIGINT, in_pass=2):
            run(*label_command(job, f'{job}_cut.csv'), status=130)


if __name__ == '__main__':
    os.environ['HOPMM_DATA'] = os.path.abspath('data')
    write_tables()
    write_camvid(Path('data/camvid'))
    write_video(Path('videos/a.mp4'), frames=60)
    write_video(Path('videos/b.mp4'), frames=30)
    for kind in ('qwen3_vl', 'smolvlm'):
        save_base(kind, kind)
    processor = transformers.AutoProcessor.from_pretrained('qwen3_vl')  # which could read no video
    processor.video_processor = transformers.Qwen3VLVideoProcessor(patch_size=8, size=VIDEO_PIXELS)
    processor.save_pretrained('qwen3_vl')
    train()
    run('export', '--model', 'base', '--out', 'export')
    run('export', '--model', 'scene', '--out', 'export_of_scene')
    run('export', '--model', 'custom/iter_6', '--format', 'transformers', '--out', 'plain')
    run('export', '--model', 'qwen', '--out', 'export_of_qwen')
    run(*TEST_QWEN)
    label()
    run(*TEST_WITH_CHOICES, 'chosen.jsonl')
    expected = {model: answers_of(model) for model in MODELS}
    expected |= {head: json.loads(run('test', f'{head}.py', head, '--tiny')) for head in HEADS}
    expected['judged'] = json.loads(run(*SCORE, *sys.argv[1:]))
    Path('expected.json').write_text(json.dumps(expected))
