from pathlib import Path

import torch
from torch.testing import assert_close

from hopmm.config.loading import load_config
from hopmm.models.tiny import shrink
from hopmm.structures import Sample
from tests.helpers import build, frame

CONFIG = Path(__file__).parent / 'configs' / 'qa-vit_llava-1.5-7b_lingoqa.py'


def test_starts_as_clip_and_reads_the_question_once_the_gates_open():
    model = build(shrink(load_config(CONFIG, {'model.encoder.layer': -1}).model))
    clip = build(shrink(load_config('llava-1.5-7b_lingoqa', {'model.encoder.layer': -1}).model))
    clip.encoder.tower.load_state_dict(model.encoder.tower.state_dict())
    samples = [Sample(question, [frame(0)]) for question in ('Go?', 'Is the light red?')]

    def patches(of, samples):
        return of.compute_tokens(samples)[0].values

    assert_close(patches(model, samples), patches(clip, samples), atol=1e-5, rtol=1e-4)
    for gate in model.encoder.gates:
        torch.nn.init.ones_(gate.opening)
    short, long = patches(model, samples)
    assert (short - long).abs().max() > 1e-3
    assert_close(short, patches(model, samples[:1])[0], atol=1e-5, rtol=1e-4)
