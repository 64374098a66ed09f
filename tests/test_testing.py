"""Each of these hints has one fault that `check_hint` must name."""

import pytest
import torch
from torch import nn

from hopmm.models import Hint
from hopmm.models.tiny import shrink
from hopmm.structures import Tokens
from hopmm.testing import HintError, check_hint
from tests.helpers import PAPER_PARTS


class Sound(Hint):
    out_width = 4

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 4)

    def extract(self, context):
        return {'colours': context.images(2).flatten(2).transpose(1, 2)}

    def forward(self, features, context):
        return Tokens.dense(self.finish(self.layer(features['colours']), context))

    def finish(self, values, context):
        return values


def faulty(**members):
    return dict(type=type('Faulty', (Sound,), members))


def with_member(name, make):
    def init(self):
        Sound.__init__(self)
        setattr(self, name, make())

    return init


FAULTS = {
    r'not \(frames, tokens, out_width\)': faulty(out_width=5),
    'mask must be bool': faulty(
        forward=lambda s, f, c: Tokens(x := s.layer(f['colours']), x[..., 0])
    ),
    'finite': faulty(finish=lambda s, x, c: x / 0),
    'depend on its batch-mates': faulty(finish=lambda s, x, c: x - x.mean(0)),
    '`extract` mixes the frames': faulty(
        extract=lambda s, c: {'colours': Sound.extract(s, c)['colours'].cumsum(0)}
    ),
    'two calls give different': faulty(finish=lambda s, x, c: nn.functional.dropout(x)),
    "list 'questions' in its `reads`": faulty(finish=lambda s, x, c: x * len(c.questions[0])),
    'never reads questions': faulty(reads=('frames', 'questions')),
    'move that use to `forward`': faulty(
        extract=lambda s, c: {'colours': Sound.extract(s, c)['colours'] + s.layer.bias[0]}
    ),
    'spare.bias, spare.weight get no gradient': faulty(
        __init__=with_member('spare', lambda: nn.Linear(1, 1))
    ),
    'NaN gradients': faulty(finish=lambda s, x, c: x + (x - x).sqrt()),
    'one blank frame with no time: TypeError': faulty(
        finish=lambda s, x, c: x + 0 * c.frames[0].time
    ),
    'once saved and loaded': faulty(
        __init__=with_member('places', lambda: torch.randn(4)), finish=lambda s, x, c: x + s.places
    ),
}


@pytest.mark.parametrize('message', FAULTS)
def test_a_fault_is_named(message):
    with pytest.raises(HintError, match=message) as error:
        check_hint(FAULTS[message])
    assert len(str(error.value).splitlines()) <= 3


@pytest.mark.parametrize('hint', [dict(type=Sound), *shrink(PAPER_PARTS)['hints'].values()])
def test_sound_hints_pass(hint):
    assert check_hint(hint) is None
