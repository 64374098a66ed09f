import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from hopmm import UserError
from hopmm.models import AffinityMerge, DropPadding
from hopmm.structures import Frame, Tokens, View
from tests.helpers import PAPER_PARTS, tiny_model

VIEW = View('pad', 336, 14)


def blank(height, width):
    return Frame(np.zeros((height, width, 3), np.uint8))


def test_a_wide_frame_loses_the_rows_that_are_all_padding():
    visual = Tokens.dense(torch.zeros(2, 580, 1), [(24, 24)] * 2)
    mask = DropPadding()(visual, {}, [blank(90, 160), blank(50, 50)], VIEW).mask
    assert mask[0].nonzero().flatten().tolist() == [*range(5 * 24, 19 * 24), *range(576, 580)]
    assert mask[1].all()


@given(st.integers(0, 1000), st.floats(0.1, 1))
def test_merging_keeps_its_share_and_averages_only_like_tokens(seed, keep):
    torch.manual_seed(seed)
    kinds = (torch.arange(64) >= 8 * (1 + seed % 7)).long()  # sky above, road below
    guide = torch.eye(2)[kinds] + 0.01 * torch.randn(64, 2)
    values = torch.stack([kinds.float(), torch.arange(64.0)], dim=-1)
    visual, hint = (Tokens.dense(x[None], [(8, 8)]) for x in (values, guide))
    merged = AffinityMerge({'affinity': 2}, keep)(visual, {'affinity': hint}, [blank(8, 8)], VIEW)
    (kept,) = merged.mask
    assert kept.sum() == round(64 * keep)
    assert_close(merged.values[0, kept, 0], kinds[kept].float())
    assert torch.equal(merged.values[0, kept, 1], values[kept, 1]) == (kept.sum() == 64)


def test_merging_needs_its_hint():
    with pytest.raises(
        UserError, match=r"model\.reducer: hint is 'affinity', and the model has none"
    ):
        tiny_model(PAPER_PARTS, hints=None, fusion=None, reducer=dict(type='AffinityMerge'))
