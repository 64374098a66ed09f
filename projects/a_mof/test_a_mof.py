from pathlib import Path

from torch.testing import assert_close

from hopmm.config.loading import load_config
from hopmm.models.tiny import shrink
from tests.helpers import build, mixed_batch

CONFIG = Path(__file__).parent / 'configs' / 'a-mof_llava-1.5-7b_lingoqa.py'


def test_each_patch_is_the_mix_of_its_two_adapted_tokens():
    model = build(shrink(load_config(CONFIG, {'model.adapter.ratio': 0.75}).model))
    visual, hints = model.compute_tokens(mixed_batch())
    dinov2 = model.fusion.projections.dinov2(hints['dinov2'].values)
    adapted = model.adapter.projector(visual.values), model.adapter.second.projector(dinov2)
    assert_close(model.embed_frames(mixed_batch()).values, 0.25 * adapted[0] + 0.75 * adapted[1])
