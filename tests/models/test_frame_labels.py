from dataclasses import replace

import pytest
from PIL import Image

from hopmm.datasets import QADataset
from hopmm.errors import UserError
from hopmm.readers import read_records
from hopmm.readers.table import write_table
from hopmm.structures import Sample
from tests.helpers import frame, tiny_model, write_rows


def labelled(template):
    return tiny_model(hints=None, fusion=None, frame_label=template).llm


def clip(*labels):
    return Sample('Go?', [replace(frame(0), camera=c, time=t) for c, t in labels], origin='row 3')


def test_each_frame_follows_its_label():
    llm = labelled('{number}. {camera}, {time:.1f} s (+{elapsed:g}):')
    text = llm.decode_prompt(llm.encode(clip(('front', 7), ('<end_of_utterance>', 7.5)), False).ids)
    picture = '<fake_token_around_image><global-img><frame><fake_token_around_image>'
    assert text == (
        f'<|im_start|>User: 1. front, 7.0 s (+0):{picture}'
        f'2. <end_of_utterance>, 7.5 s (+0.5):{picture}Go?<end_of_utterance>\nAssistant:'
    )
    ids = llm.encode(clip(('<end_of_utterance>', 0)), False).ids
    assert ids.count(llm.prompts.stop_id) == 1


@pytest.mark.parametrize(('template', 'added'), [(None, ''), ('#{number}', ' #{}')])
def test_the_names_in_a_conversation_label_its_frames(tmp_path, template, added):
    Image.new('RGB', (8, 8)).save(tmp_path / 'a.png')
    turns = [{'role': 'user', 'content': 'Front: <image> Back: <image> Which is clear?'}]
    path = write_rows(tmp_path / 't.jsonl', [{'images': ['a.png'] * 2, 'messages': turns}])
    write_table(tmp_path / 'converted.jsonl', read_records(path, needs_answers=False))
    llm, (sample,) = labelled(template), QADataset(tmp_path / 'converted.jsonl')
    picture = '<fake_token_around_image><global-img><frame><fake_token_around_image>'
    assert llm.decode_prompt(llm.encode(sample, False).ids).startswith(
        f'<|im_start|>User: Front:{added.format(1)}{picture}Back:{added.format(2)}{picture}Which is'
    )
    with pytest.raises(UserError, match='line 1: 2 "frame_labels" for 1 frame'):
        llm.encode(replace(sample, frames=sample.frames[:1]), False)


def test_a_frame_that_lacks_what_its_label_needs_is_named():
    with pytest.raises(UserError, match=r'row 3: .* frame 2 has no camera; give "cameras"'):
        labelled('{camera}:').encode(clip(('front', None), (None, None)), False)


@pytest.mark.parametrize('template', ['{cam}', '{}', '{camera.upper}', '{camera:.1f}', '{time', 7])
def test_a_bad_template_is_refused_as_the_model_is_built(template):
    with pytest.raises(UserError, match='frame_label'):
        labelled(template)
