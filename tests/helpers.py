import json
import os
import socket
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from hopmm.cli import main
from hopmm.config.loading import load_config
from hopmm.media import Footage
from hopmm.models.runtime import build_model
from hopmm.models.tiny import shrink
from hopmm.readers import Record
from hopmm.structures import Frame, Sample

ROOT = Path(__file__).parents[1]
HOP = 'hop_smolvlm-256m_camvid'
HAS_QWEN3_VL = not transformers.__version__.startswith('4.')
needs_qwen3_vl = pytest.mark.skipif(not HAS_QWEN3_VL, reason='Qwen3-VL needs transformers 5')
needs_base = pytest.mark.skipif(not HAS_QWEN3_VL, reason='model.base needs transformers 5')
needs_lora = pytest.mark.skipif(
    bool(find_spec('xtuner')), reason="xtuner's bitsandbytes breaks peft"
)
FUSIONS = [
    'Concatenation',
    'SelfCrossAttention',
    'ParallelCrossAttention',
    'SequentialCrossAttention',
    'JointCrossAttention',
]
SMALL_PARTS = dict(
    type='HoP',
    encoder=dict(type='SigLIPEncoder'),
    hints=dict(
        affinity=dict(type='DINOv2Affinity'),
        semantic=dict(type='DETRSemantic'),
        question=dict(type='LLMQuestion'),
    ),
    fusion=dict(type='JointCrossAttention'),
    adapter=dict(type='PixelShuffleAdapter'),
    llm=dict(type='HFCausalLM', template='smolvlm'),
    max_new_tokens=6,
)
PAPER_PARTS = dict(
    SMALL_PARTS,
    encoder=dict(type='CLIPEncoder'),
    hints=dict(SMALL_PARTS['hints'], semantic=dict(type='Mask2FormerSemantic')),
    adapter=dict(type='MLPAdapter'),
    llm=dict(type='HFCausalLM', template='vicuna_v1'),
)


def build(cfg, seed=0, **options):
    torch.manual_seed(seed)
    return build_model(cfg, 'cpu', **{'precision': 'fp32', **options}).eval()


def tiny_model(parts=SMALL_PARTS, seed=0, **changes):
    """With a live fusion: an untrained one ignores its hints, and would pass tests for nothing."""
    return wake_fusion(build(shrink({**parts, **changes}), seed))


def wake_fusion(model):
    for name, parameter in model.named_parameters():
        if name.startswith('fusion.') and '.output.' in name:
            torch.nn.init.normal_(parameter, std=0.3)
    return model


def frame(seed, height=48, width=80):
    blocks = np.random.default_rng(seed).integers(0, 256, (height // 8, width // 8, 3), np.uint8)
    return Frame(blocks.repeat(8, axis=0).repeat(8, axis=1))


def mixed_batch():
    return [
        Sample('Is it safe to go?', [frame(1)], ['No, wait.']),
        Sample('What does a red light mean?', [], ['Stop.']),
        Sample('Why?', [frame(2), frame(3, 64, 40), frame(1)], ['A cyclist is crossing the road.']),
        Sample('And now?', [frame(4)] * 2, ['Yes.'], history=[('Is the road clear?', 'No.')]),
    ]


def said(results):
    """The inferencer's results, without the figures whose last digits depend on the batch."""
    return [(each['question'], each['answer'], each['finish_reason']) for each in results]


def record(number, *references, **labels):
    return Record(str(number), f'row {number}', Footage(), 'Go?', references, **labels)


def write_rows(path, rows):
    path.write_text(''.join(json.dumps(row) + '\n' for row in rows), encoding='utf-8')
    return path


def read_rows(path):
    return [json.loads(line) for line in Path(path).read_text(encoding='utf-8').splitlines()]


def run_options(table, work_dir):
    options = {'work_dir': str(work_dir), 'precision': 'fp32', 'model.max_new_tokens': 8}
    for stage in ('train', 'val', 'test'):
        options[f'{stage}_dataloader.dataset.ann_file'] = str(table)
        options[f'{stage}_dataloader.num_workers'] = 0
    return {**options, 'default_hooks.logger.interval': 1, 'log_processor.window_size': 1}


def tiny_config(table, work_dir, options=None, config=HOP):
    given = run_options(table, work_dir) | (options or {})
    if given.get('val_dataloader', {}) is None:  # a config that has none
        given = {
            key: value for key, value in given.items() if not key.startswith('val_dataloader.')
        }
    cfg = load_config(config, given)
    cfg.model = shrink(cfg.model)
    return cfg


def logged(work_dir, key='loss'):
    files = sorted(Path(work_dir).glob('*/vis_data/scalars.json'))
    return [row[key] for file in files for row in read_rows(file) if key in row]


def output_of(capsys, *argv, status=0):
    capsys.readouterr()
    assert main([str(word) for word in argv]) == status, capsys.readouterr().err
    return capsys.readouterr().out


def error_of(capsys, *argv):
    capsys.readouterr()
    assert main([str(word) for word in argv]) == 2
    out, err = capsys.readouterr()
    assert not out and 'Traceback' not in err, out + err
    assert err.splitlines()[-1].startswith('hopmm: error: ')
    return err.splitlines()[-1]


def free_port():
    with socket.socket() as probe:
        probe.bind(('127.0.0.1', 0))
        return str(probe.getsockname()[1])


def run_program(*command, cwd=ROOT):
    env = {**os.environ, 'PYTHON': sys.executable, 'PORT': free_port()}
    return subprocess.run(
        [str(word) for word in command],
        cwd=cwd,
        env=env,
        capture_output=True,
        text=True,
        timeout=900,
    )
