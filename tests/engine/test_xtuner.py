"""Through xtuner's own command and classes. `make test-pinned` has them."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from hopmm import HoPInferencer
from hopmm.apis import runs
from hopmm.config.loading import load_config
from hopmm.models.checkpoints.folder import Checkpoint
from hopmm.structures import Context, Sample
from tests.engine.launching import (
    DEVICES,
    on_cpus,  # noqa: F401
    running,
    write_run,
)
from tests.helpers import ROOT, build, frame, logged
from tests.models.test_llava_layouts import parts, saved  # noqa: F401

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xtuner,
    pytest.mark.skipif(not find_spec('xtuner'), reason='xtuner is in `make test-pinned`'),
]
OVERLAY = ROOT / 'configs/xtuner/hop-xtuner_llava-1.5-7b_lingoqa.py'


@pytest.mark.parametrize('device', DEVICES)
@pytest.mark.parametrize(
    ('zero', 'processes', 'precision'), [(2, 2, 'fp32'), (3, 2, 'fp32'), (2, 1, 'bf16')]
)
def test_xtuner_trains_as_hopmm_does(toy_table, tmp_path, zero, processes, precision, device):
    # xtuner drops paramwise_cfg.
    options = {'optim_wrapper.paramwise_cfg': None, 'val_cfg': None, 'precision': precision}
    _, base = write_run(toy_table, tmp_path, options)
    expected = runs.train(load_config(base))
    overlay = OVERLAY.read_text().replace('../hop/hop_llava-1.5-7b_lingoqa.py', base.name)
    (tmp_path / 'overlay.py').write_text(overlay)

    job = {
        'PATH': f'{Path(sys.executable).parent}:{os.environ["PATH"]}',
        'NPROC_PER_NODE': str(processes),
    }
    command = ['xtuner', 'train', tmp_path / 'overlay.py', '--deepspeed', f'deepspeed_zero{zero}']
    with running(*command, '--work-dir', tmp_path / 'x', **job) as xtuner:
        err = xtuner.communicate(timeout=900)[1].partition('Traceback')[2]
    assert (tmp_path / 'x' / 'iter_4').is_dir(), err[:6000]  # it exits 0 on failure
    tolerance = 1e-3 if precision == 'fp32' else 3e-2
    assert logged(tmp_path / 'x') == pytest.approx(logged(tmp_path / 'one'), rel=tolerance)
    trained, start = (
        load_file(Checkpoint.open(tmp_path / name).weights_file) for name in ('x', 'awake')
    )
    assert_close(trained, load_file(expected / 'model.safetensors'), atol=2e-2, rtol=1e-2)
    for name in ('fusion.layers.joint.value.weight', 'hints.semantic.label_embedding.weight'):
        assert not torch.equal(trained[name], start[name])
    assert Checkpoint.open(tmp_path / 'x').meta['config']['custom_imports']['imports'] == []
    assert HoPInferencer(tmp_path / 'x')(frame(0).pixels, 'Go?', max_new_tokens=2)


@torch.no_grad()
def test_a_checkpoint_of_xtuners_llava_gives_its_logits(saved, tmp_path):  # noqa: F811
    import transformers
    from torchvision.transforms.functional import normalize
    from transformers.image_utils import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD
    from xtuner.model import LLaVAModel

    llm = transformers.AutoModelForCausalLM.from_pretrained(saved / 'vicuna')
    tower = transformers.CLIPVisionModel.from_pretrained(saved / 'clip')
    peer = LLaVAModel(
        llm, tower, freeze_visual_encoder=True, use_activation_checkpointing=False
    ).eval()
    for weight in peer.projector.parameters():
        weight.normal_(std=0.3)
    torch.save({'state_dict': peer.state_dict()}, tmp_path / 'iter_1.pth')
    model = build(parts(saved, 'clip', tmp_path / 'iter_1.pth', architecture=str(saved / 'vicuna')))

    sample = Sample('Why?', [frame(0)], ['A bus.'])
    prompt = model.llm.encode(sample, with_answer=True)
    ids = torch.tensor([prompt.ids + prompt.answer[:-1]])  # in which both mark a frame with -200
    pixels = Context(model.encoder.view, torch.device('cpu'), {'frames': sample.frames}).images()
    data = {'input_ids': ids, 'pixel_values': normalize(pixels, OPENAI_CLIP_MEAN, OPENAI_CLIP_STD)}
    logits = peer(data, mode='tensor').logits[0, -len(prompt.answer) :]
    assert_close(model([sample]), logits, atol=1e-4, rtol=1e-4)
