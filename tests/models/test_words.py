"""Hints in words: what they say, and where it goes."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from hopmm.analysis.explanation import explain
from hopmm.errors import UserError
from hopmm.media.images import read_frame
from hopmm.models import DETRWords, WordHint
from hopmm.models.tiny import shrink
from hopmm.structures import Context, Sample, View
from hopmm.testing import check_hint
from tests.helpers import PAPER_PARTS, SMALL_PARTS, build, frame, mixed_batch, tiny_model
from tests.pretrained import DETR, downloaded, real_data

TINY_DETR = shrink({'hints': {'words': dict(type='DETRWords')}})['hints']['words']


class Brightness(WordHint):
    def __init__(self, text_width):
        super().__init__()
        self.out_width = text_width

    def describe(self, features, context):
        return [self.say(frame) for frame in context.frames]

    @staticmethod
    def say(frame):
        return ' bright' * (frame.pixels[0, 0, 0] % 3) + '.'


class Note(Brightness):
    reads = ('fields',)

    def describe(self, features, context):
        return [fields['note'] for fields in context.fields]


@pytest.mark.parametrize('parts', [SMALL_PARTS, PAPER_PARTS], ids=['SmolVLM', 'LLaVA'])
@pytest.mark.parametrize('reducer', [None, dict(type='AffinityMerge')], ids=['whole', 'reduced'])
def test_words_follow_each_frames_tokens_and_leave_them_as_they_were(parts, reducer):
    hints = {**parts['hints'], 'words': dict(type=Brightness)}
    plain, told = (tiny_model(parts, hints=h, reducer=reducer) for h in (parts['hints'], hints))
    batch, table = mixed_batch(), told.llm.lm.model.get_input_embeddings().weight
    before, after = plain.embed_frames(batch), told.embed_frames(batch)
    for row, each in enumerate(each for sample in batch for each in sample.frames):
        words = table[told.llm.tokenize(Brightness.say(each))]
        expected = torch.cat([before.values[row, before.mask[row]], words])
        assert_close(after.values[row, after.mask[row]], expected)
    assert_close(told(batch, without_hints=['words']), plain(batch))


def test_words_need_no_fusion_and_a_clips_questions_share_them():
    model = tiny_model(hints={'words': TINY_DETR}, fusion=None)
    first, _, other, _ = mixed_batch()
    batch = [first, other, replace(first, question='Why not?')]
    assert model.embed_frames(batch).originals == [0, 1, 2, 3, 0]
    assert_close(model(batch), torch.cat([model([sample]) for sample in batch]))
    (shown,) = explain(model, first, max_new_tokens=2).frames
    assert set(shown.llm) == {'with hints', 'without hints'}
    assert all(region.label in shown.words['words'] for region in shown.regions['words'])


def test_detr_words_keep_the_contract():
    check_hint(TINY_DETR)


def test_detr_words_say_what_transformers_own_postprocessing_finds():
    from transformers import DetrImageProcessor

    names = {'person': 'walker', 'car': 'car', 'truck': 'car'}
    hint = DETRWords(8, downloaded(DETR), top_k=100, image_size=(360, 480), names=names).eval()
    hint.teacher.load()
    picture = read_frame(real_data('camvid') / 'train' / '0016E5_00630.jpg')
    context, outputs = Context(View('pad', 32, 8), torch.device('cpu'), {'frames': [picture]}), []
    with torch.no_grad(), hint.teacher.register_forward_hook(lambda *call: outputs.append(call[2])):
        (told,) = hint.describe(hint.extract(context), context)
    (found,) = DetrImageProcessor().post_process_object_detection(outputs[0], 0.9)
    expected = set()
    for number, (left, _, right, _) in zip(found['labels'].tolist(), found['boxes'], strict=True):
        if word := names.get(hint.teacher.model.config.id2label[number]):
            expected |= {f'{word} on the left'} if left < 0.5 else set()
            expected |= {f'{word} on the right'} if right > 0.5 else set()
    assert len(expected) > 1 and told == f' {", ".join(sorted(expected))}.'


def test_below_the_least_confidence_nothing_is_told():
    model = tiny_model(hints={'words': TINY_DETR}, fusion=None)
    model.hints['words'].min_confidence = 1
    told = model.compute_tokens([Sample('Go?', [frame(0)])])[1]['words']
    assert_close(told.values, model.llm.embed_texts([' nothing.']).values)
    assert not explain(model, Sample('Go?', [frame(0)]), max_new_tokens=1).frames[0].regions


def test_one_rows_words_get_no_other_row_refused():
    model = tiny_model(hints={'words': dict(type=Note)}, fusion=None)
    short, long = (Sample('Go?', [frame(0)], ['No.'], fields={'note': 'a' * n}) for n in (1, 30))
    prompt = model.measure(short, True, {})
    model.llm.max_length = len(prompt.ids + prompt.answer) + 1
    model.check_lengths([long, short], training=True)
    model([short])
    with pytest.raises(UserError, match='use fewer frames or less text'):
        model([long])
    with pytest.raises(UserError, match='a hint says 999 tokens'):
        model([replace(short, fields={'note': 'a' * 999})])
    with pytest.raises(UserError, match='one text a frame'):
        model([replace(short, fields={'note': None})])


def test_other_words_need_no_other_stored_features(tmp_path):
    def folder_of(**changes):
        cfg = shrink(SMALL_PARTS) | dict(hints={'words': TINY_DETR | changes}, fusion=None)
        model = build(cfg, feature_cache={'folder': tmp_path})
        return model.feature_cache._path((model.hints['words'],))

    assert folder_of() == folder_of(min_confidence=0.5, names={'LABEL_0': 'car'})
    assert folder_of() != folder_of(top_k=8)


@pytest.mark.parametrize(
    ('options', 'message'),
    [
        (dict(names={'walker': 'pedestrian'}), "no label 'walker'; .* some of LABEL_0"),
        (dict(names=['LABEL_0']), 'names must be a dict'),
        (dict(names={'LABEL_0': None}), 'names must be a dict'),
        (dict(min_confidence=90), 'min_confidence must be from 0 to 1'),
    ],
)
def test_wrong_settings_are_named(options, message):
    settings = {key: value for key, value in TINY_DETR.items() if key != 'type'}
    with pytest.raises(UserError, match=message):
        DETRWords(8, **settings | options)
