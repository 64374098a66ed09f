from dataclasses import replace

import pytest

from hopmm.errors import UserError
from hopmm.structures import Sample
from tests.helpers import frame, tiny_model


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


def test_a_frame_that_lacks_what_its_label_needs_is_named():
    with pytest.raises(UserError, match=r'row 3: .* frame 2 has no camera; give "cameras"'):
        labelled('{camera}:').encode(clip(('front', None), (None, None)), False)


@pytest.mark.parametrize('template', ['{cam}', '{}', '{camera.upper}', '{camera:.1f}', '{time', 7])
def test_a_bad_template_is_refused_as_the_model_is_built(template):
    with pytest.raises(UserError, match='frame_label'):
        labelled(template)
