import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from hopmm.registry import FUSIONS as REGISTRY
from hopmm.structures import Tokens
from tests.helpers import FUSIONS

WIDTH, HEADS = 8, 2
HINT_WIDTHS = {'a': WIDTH, 's': 5, 'q': 12}


def make(name, balance=False):
    torch.manual_seed(0)
    settings = {} if name == 'Concatenation' else dict(num_heads=HEADS, balance=balance)
    if name.endswith('+P'):
        name, settings['attend_to_visual'] = name.removesuffix('+P'), True
    fusion = REGISTRY.build(
        dict(type=name, visual_width=WIDTH, hint_widths=HINT_WIDTHS, **settings)
    )
    for parameter in fusion.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    return fusion.double()


def attend(layer, x, sources, balance):
    """CA(x, [sources]) for one frame, head by head."""
    y = torch.cat(sources)
    q = x @ layer.query.weight.T + layer.query.bias
    k = y @ layer.key.weight.T + layer.key.bias
    v = y @ layer.value.weight.T + layer.value.bias
    shift = [math.log(len(source)) if balance else 0 for source in sources for _ in source]
    heads, size = [], WIDTH // HEADS
    for start in range(0, WIDTH, size):
        head = slice(start, start + size)
        weights = (q[:, head] @ k[:, head].T / math.sqrt(size) - torch.tensor(shift)).exp()
        heads.append(weights / weights.sum(1, keepdim=True) @ v[:, head])
    return torch.cat(heads, 1) @ layer.output.weight.T + layer.output.bias


def equation(name, fusion, P, hints, balance):
    A = hints['a']
    S = hints['s'] @ fusion.projections.s.weight.T + fusion.projections.s.bias
    Q = hints['q'] @ fusion.projections.q.weight.T + fusion.projections.q.bias

    def CA(layer, x, *sources):
        return attend(fusion.layers[layer], x, sources, balance)

    return {
        'Concatenation': lambda: torch.cat([P, A, S, Q]),
        'SelfCrossAttention': lambda: P + CA('cross', CA('self', P, P), A, S, Q),
        'ParallelCrossAttention': lambda: P + CA('a', P, A) + CA('s', P, S) + CA('q', P, Q),
        'SequentialCrossAttention': lambda: P + CA('q', CA('s', CA('a', P, A), S), Q),
        'ParallelCrossAttention+P': lambda: (
            P + CA('a', P, P, A) + CA('s', P, P, S) + CA('q', P, P, Q)
        ),
        'SequentialCrossAttention+P': lambda: P + CA('q', CA('s', CA('a', P, P, A), P, S), P, Q),
        'JointCrossAttention': lambda: P + CA('joint', P, P, A, S, Q),
    }[name]()


def padded(width, masks):
    mask = torch.tensor(masks)
    values = torch.randn(*mask.shape, width, dtype=torch.double)
    return Tokens(values.masked_fill(~mask[..., None], torch.nan), mask)


two_rows = st.lists(
    st.lists(st.booleans(), min_size=4, max_size=4).filter(any), min_size=2, max_size=2
)


@pytest.mark.parametrize('balance', [False, True])
@pytest.mark.parametrize(
    'name', [*FUSIONS, 'ParallelCrossAttention+P', 'SequentialCrossAttention+P']
)
@given(masks=st.fixed_dictionaries(dict.fromkeys(HINT_WIDTHS, two_rows)))
def test_each_fusion_equals_its_equation_whatever_the_padding(name, balance, masks):
    fusion = make(name, balance)
    visual = Tokens.dense(torch.randn(2, 6, WIDTH, dtype=torch.double))
    hints = {key: padded(width, masks[key]) for key, width in HINT_WIDTHS.items()}
    fused = fusion(visual, hints)
    for row in range(2):
        real = {key: hint.values[row][hint.mask[row]] for key, hint in hints.items()}
        expected = equation(name, fusion, visual.values[row], real, balance)
        assert_close(fused.values[row][fused.mask[row]], expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize('name', FUSIONS)
def test_a_frame_whose_hints_are_empty_keeps_finite_values_and_gradients(name):
    fusion = make(name, balance=True)
    visual = Tokens.dense(torch.randn(2, 6, WIDTH, dtype=torch.double))
    hints = {key: padded(width, [[False] * 2, [True] * 2]) for key, width in HINT_WIDTHS.items()}
    fused = fusion(visual, hints)
    fused.values[fused.mask].sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in fusion.parameters())
    if name != 'JointCrossAttention':  # which also attends to P
        assert torch.equal(fused.values[0][fused.mask[0]], visual.values[0])


@pytest.mark.parametrize(
    ('name', 'millions'), list(zip(FUSIONS[1:], [12.9, 17.1, 17.1, 8.7], strict=True))
)
def test_parameter_counts_are_the_papers(name, millions):
    widths = {'a': 1024, 's': 256, 'q': 4096}
    with torch.device('meta'):
        fusion = REGISTRY.build(dict(type=name, visual_width=1024, hint_widths=widths))
    assert round(sum(p.numel() for p in fusion.parameters()) / 1e6, 1) == millions
