"""Exports between transformers 5 and 4. The other version is that of the main environment."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

from hopmm import HoPInferencer, UserError
from hopmm.apis.export import export
from hopmm.config.loading import load_config
from hopmm.models.tiny import shrink
from hopmm.structures import Sample
from hopmm.utils.compat.transformers_versions import IS_VERSION_4, with_version_4_keys
from tests import pretrained
from tests.helpers import HOP, ROOT, frame

SAMPLE = Sample('Is <image> safe?', [frame(0)], ['Yes.'], [('Stop?', 'No.')])
ROPE = dict(rope_theta=100_000, rope_scaling=dict(rope_type='linear', factor=2.0))


def write_export(folder):
    """With real towers and a real tokenizer, whose files differ between the versions."""
    cfg = load_config(HOP, {'precision': 'fp32'})
    detr = dict(type='DETRSemantic', pretrained=pretrained.downloaded(pretrained.DETR))
    cfg.model = shrink(cfg.model)
    cfg.model.hints = dict(real=dict(detr, image_size=(64, 64)))
    dinov2 = pretrained.downloaded(pretrained.DINOV2)
    cfg.model.encoder = dict(type='DINOv2Encoder', pretrained=dinov2, image_size=56)
    cfg.model.llm.update(tokenizer=pretrained.downloaded(pretrained.SMOLVLM), template='smolvlm')
    cfg.model.llm.architecture.update(ROPE, vocab_size=49280)
    export(cfg, folder)


@torch.no_grad()
def outputs_of(folder):
    model = HoPInferencer(folder).model
    return {'logits': model([SAMPLE]), 'detr': model.compute_tokens([SAMPLE])[1]['real'].values}


def in_the_main_environment(*arguments):
    if not (python := ROOT / '.venv/bin/python').exists():
        pretrained.absent('it needs .venv too; run: make test')
    command = [python, '-m', 'tests.apis.test_export_versions', *arguments]
    subprocess.run(command, cwd=ROOT, check=True)


def test_rope_gets_its_old_keys_at_any_depth():
    rope = dict(rope_type='yarn', factor=4.0, rope_theta=1e6)
    text = with_version_4_keys({'text_config': dict(model_type='qwen2', rope_parameters=rope)})
    assert text['text_config'] == dict(
        model_type='qwen2',
        rope_parameters=rope,
        rope_theta=1e6,
        rope_scaling=dict(rope_type='yarn', factor=4.0),
    )


@pytest.mark.slow
@pytest.mark.xtuner
@pytest.mark.skipif(not IS_VERSION_4, reason='it runs under transformers 4')
def test_each_version_opens_the_others_export(tmp_path):
    write_export(tmp_path / 'by-4')
    in_the_main_environment(tmp_path)
    for name in ('by-4', 'by-5'):
        expected = torch.load(tmp_path / f'{name}.pt')
        torch.testing.assert_close(outputs_of(tmp_path / name), expected, atol=1e-3, rtol=1e-3)

    plain = transformers.AutoConfig.from_pretrained(tmp_path / 'by-5/llm')
    assert (plain.rope_theta, plain.rope_scaling) == tuple(ROPE.values())
    manifest = json.loads((path := tmp_path / 'by-5/hopmm.json').read_bytes())
    assert manifest.pop('transformers').startswith('5.')
    path.write_text(json.dumps(manifest))
    with pytest.raises(UserError, match=r'written with transformers 5.*export it again'):
        HoPInferencer(tmp_path / 'by-5')


if __name__ == '__main__':
    write_export((root := Path(sys.argv[1])) / 'by-5')
    for name in ('by-4', 'by-5'):
        torch.save(outputs_of(root / name), root / f'{name}.pt')
