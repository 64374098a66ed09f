from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from hopmm import UserError
from hopmm.models import Hint
from hopmm.structures import Frame, Sample, Tokens
from tests.helpers import frame, mixed_batch, tiny_model


class Probe(Hint):
    """Counts the rows that its frozen half is asked for."""

    out_width = 1

    def __init__(self, reads=('frames',), touches=None):
        super().__init__()
        self.reads, self.touches, self.rows = reads, touches or reads[0], 0

    def extract(self, context):
        value = getattr(context, self.touches)
        rows = len(value.values if isinstance(value, Tokens) else value)
        self.rows += rows
        return {'ones': torch.ones(rows, 1, 1)}

    def forward(self, features, context):
        return Tokens.dense(features['ones'])


class Columns(Hint):
    """A token for every eighth column, so frames of different widths have different counts."""

    out_width = 3

    def extract(self, context):
        values = torch.stack([torch.tensor(f.pixels[0, ::8]) / 255 for f in context.frames])
        return {'values': values, 'mask': torch.ones(values.shape[:2], dtype=torch.bool)}

    def forward(self, features, context):
        return Tokens(features['values'], features['mask'])


def test_each_frames_frozen_features_are_computed_once():
    model, counts = tiny_model(), []
    for part in (model.encoder.tower, model.hints.affinity.teacher, model.hints.semantic.teacher):
        part.register_forward_hook(lambda _, __, out: counts.append(len(out.last_hidden_state)))
    computed = model(mixed_batch())
    assert sum(counts) == 3 * 4  # the batch shows 6 frames, of which 4 differ
    assert_close(model(mixed_batch()), computed, atol=1e-5, rtol=1e-5)
    model([Sample('Another question?', [Frame(frame(1).pixels.copy())], ['Yes.'])])
    assert sum(counts) == 3 * 4


@pytest.mark.parametrize(
    ('reads', 'recomputed_for'),
    [
        ('frames', {'picture'}),
        ('visual', {'picture'}),
        ('clips', {'picture', 'neighbour'}),
        ('questions', {'question'}),
        ('fields', {'fields'}),
    ],
)
def test_the_cache_key_follows_from_what_a_hint_reads(reads, recomputed_for):
    model = tiny_model(hints=dict(probe=dict(type=Probe, reads=(reads,))))
    sample = Sample('Go?', [frame(0), frame(1)], fields={'speed': 3})
    changes = {
        'neighbour': replace(sample, frames=[frame(0)]),
        'picture': replace(sample, frames=[frame(2), frame(1)]),
        'question': replace(sample, question='Stop?'),
        'fields': replace(sample, fields={'speed': 4}),
        'answer': replace(sample, references=['No.']),
    }
    model.compute_tokens([sample])
    for name, changed in changes.items():
        before = model.hints.probe.rows
        model.compute_tokens([changed])
        assert (model.hints.probe.rows > before) == (name in recomputed_for), name


def test_token_counts_may_differ_between_frames():
    model, batch = tiny_model(hints=dict(columns=dict(type=Columns))), mixed_batch()
    assert model.compute_tokens(batch)[1]['columns'].mask.sum(1).tolist() == [10, 10, 5, 10, 10, 10]
    assert_close(model(batch), torch.cat([model([s]) for s in batch]), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ('settings', 'message'),
    [
        (dict(touches='questions'), "cannot read context.questions: list 'questions'"),
        (dict(reads=('question_embeddings',)), 'Probe.extract cannot read'),
        (dict(reads=('answers',)), 'Probe.reads'),
    ],
)
def test_a_hint_reads_only_what_it_declares(settings, message):
    with pytest.raises(UserError, match=message):
        tiny_model(hints=dict(probe=dict(type=Probe, **settings)))(mixed_batch())


def test_a_wrong_width_is_named():
    model = tiny_model(hints=dict(probe=dict(type=Probe)))
    model.hints.probe.out_width = 2
    with pytest.raises(UserError, match=r'Probe gave tokens of shape \(6, 1, 1\)'):
        model(mixed_batch())
