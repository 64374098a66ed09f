"""Hints about a whole clip, and parts with losses of their own."""

from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from hopmm import UserError
from hopmm.analysis.explanation import explain
from hopmm.apis import runs
from hopmm.models import Hint, JointCrossAttention, WordHint
from hopmm.registry import FUSIONS, HINTS
from hopmm.structures import InView, Sample, Tokens
from hopmm.testing import HintError, check_hint
from tests.helpers import frame, logged, mixed_batch, tiny_config, tiny_model


class Speed(WordHint):
    reads, per_clip = ('fields',), True

    def __init__(self, text_width):
        super().__init__()
        self.out_width = text_width

    def describe(self, features, context):
        return [f' We drive at {row.get("speed")} km/h.' for row in context.fields]


class Number(Speed):
    reads, per_clip = ('clips',), False

    def describe(self, features, context):
        return [f' #{clip.position}' for clip in context.clips]


def clips():
    return [
        Sample('Go?', [frame(1), frame(2), frame(3)], ['No.'], fields={'speed': 30}),
        Sample('What is a kerb?', [], ['An edge.']),
        Sample('Why?', [frame(4)], ['A bus.'], fields={'speed': 5}),
    ]


def test_a_clips_words_are_said_once_after_all_else_about_its_last_frame():
    model = tiny_model(hints=dict(speed=dict(type=Speed), n=dict(type=Number)), fusion=None)
    visual = model.embed_frames(clips())
    patches = visual.grids[0][0] * visual.grids[0][1]
    texts = [' #0', ' #1', ' #2 We drive at 30 km/h.', ' #0 We drive at 5 km/h.']
    for values, mask, text in zip(visual.values, visual.mask, texts, strict=True):
        assert_close(values[mask][patches:], model.llm.embed_texts([text]).values[0])
    frames = explain(model, clips()[0], 1).frames
    assert [each.words.get('speed') for each in frames] == [None, None, ' We drive at 30 km/h.']


class LastColour(Hint):
    out_width, per_clip = 3, True

    def renderings(self, view):
        return [InView(view)]

    def extract(self, context):
        return {'colour': context.images().mean(dim=(2, 3))[:, None]}

    def forward(self, features, context):
        return Tokens.dense(features['colour'])


def test_a_clips_tokens_are_computed_once_and_fused_with_each_of_its_frames():
    model = tiny_model(hints=dict(colour=dict(type=LastColour)))
    batch = model.preparer()(clips())
    assert len(batch.pictures.made) == 4 + 2  # the encoder's, and the hint's
    tokens = model.compute_tokens(batch)[1]['colour'].values[:, 0]
    lasts = [frame(3)] * 3 + [frame(4)]
    expected = torch.stack([torch.tensor(each.pixels.mean(axis=(0, 1))) / 255 for each in lasts])
    assert_close(tokens, expected.float(), atol=0.01, rtol=0)
    assert len(explain(model, clips()[0], 1).frames) == 3
    check_hint(dict(type=LastColour))
    check_hint(dict(type=Speed), fields={'speed': 3})


@HINTS.register_module()
class Brightness(Hint):
    out_width = 8

    def __init__(self, weight=0.5):
        super().__init__()
        self.aux_loss_weights = {'guess': weight}
        self.guess = nn.Parameter(torch.zeros(()))

    def forward(self, features, context):
        truth = torch.tensor([each.pixels.mean() / 255 for each in context.frames]).float()
        tokens = Tokens.dense(torch.ones(len(truth), 1, 8))
        return replace(tokens, losses={'guess': (self.guess - truth) ** 2})


@FUSIONS.register_module()
class Gentle(JointCrossAttention):
    aux_loss_weights = {'size': 2.0}  # noqa: RUF012

    def fuse(self, visual, hints):
        fused = super().fuse(visual, hints)
        return replace(fused, losses={'size': (fused.values - visual.values).square().mean((1, 2))})


WITH_LOSSES = dict(hints=dict(light=dict(type='Brightness')), fusion=dict(type='Gentle'))


def test_a_parts_loss_is_weighed_and_averaged_as_the_answers_is():
    model, samples = tiny_model(**WITH_LOSSES), [*mixed_batch(), mixed_batch()[0]]
    losses = model(samples, mode='loss')
    assert list(losses) == ['loss_answer', 'hints.light.loss_guess', 'fusion.loss_size']
    counts = [model.count_answer_tokens([sample]) for sample in samples]
    own = [
        sum((f.pixels.mean() / 255) ** 2 for f in s.frames) / max(len(s.frames), 1) for s in samples
    ]
    expected = 0.5 * sum(n * loss for n, loss in zip(counts, own, strict=True)) / sum(counts)
    assert losses['hints.light.loss_guess'].item() == pytest.approx(expected, rel=1e-5)

    text_only = model([samples[1]], mode='loss')
    model.parse_losses(text_only)[0].backward()
    assert text_only['hints.light.loss_guess'] == 0 and model.hints['light'].guess.grad == 0


def test_training_logs_and_learns_them_whatever_the_batch_size(toy_table, tmp_path):
    for size in (6, 2):
        options = {f'model.{key}': dict(part, _delete_=True) for key, part in WITH_LOSSES.items()}
        options |= {'train_dataloader.batch_size': size, 'train_cfg.global_batch_size': 6}
        options |= {'train_cfg.max_epochs': 2, 'val_cfg': None, 'optim_wrapper.optimizer.lr': 0.01}
        runs.train(tiny_config(toy_table, tmp_path / str(size), options))
    names = ['loss_answer', 'hints.light.loss_guess', 'fusion.loss_size']
    whole, parted = ([logged(tmp_path / size, name) for name in names] for size in '62')
    assert_close(whole, parted, rtol=1e-3, atol=1e-6)
    assert logged(tmp_path / '6') == pytest.approx(list(map(sum, zip(*whole, strict=True))))
    assert whole[1][-1] < whole[1][0]


def test_a_loss_that_is_not_declared_or_not_by_row_is_refused():
    model = tiny_model(**WITH_LOSSES)
    model.hints['light'].aux_loss_weights = {}
    with pytest.raises(UserError, match=r"model\.hints\.light gave the losses \['guess'\]"):
        model(mixed_batch(), mode='loss')
    with pytest.raises(UserError, match='one value for each of the 2 rows'):
        replace(Tokens.dense(torch.ones(2, 1, 1)), losses={'mean': torch.zeros(())})


class NotANumber(Brightness):
    def forward(self, features, context):
        tokens = super().forward(features, context)
        return replace(tokens, losses={'guess': tokens.losses['guess'] * torch.nan})


def test_check_hint_counts_a_loss_as_a_parameters_use_and_refuses_nan():
    check_hint(dict(type=Brightness))
    with pytest.raises(HintError, match="its loss 'guess' is not finite"):
        check_hint(dict(type=NotANumber))
