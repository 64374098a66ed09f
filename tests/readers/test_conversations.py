import pytest

from hopmm import UserError
from hopmm.readers import RecordFile, read_records
from tests.helpers import write_rows
from tests.layouts import write_json
from tests.pretrained import real_data


def llava(*texts):
    return [{'from': ('human', 'gpt')[i % 2], 'value': text} for i, text in enumerate(texts)]


def messages(*texts):
    return [{'role': ('user', 'assistant')[i % 2], 'content': t} for i, t in enumerate(texts)]


def read(tmp_path, *rows):
    return read_records(write_rows(tmp_path / 't.jsonl', rows), needs_files=False)


@pytest.mark.parametrize(
    'row',
    [
        {'image': 'a.jpg', 'conversations': llava('<image>\nGo?', 'No.', 'Why?', 'Red.')},
        {'image': ['a.jpg'], 'conversations': llava('Go?\n<image>', 'No.', 'Why?', 'Red.')},
        {'images': ['a.jpg'], 'messages': messages('<image>Go?', 'No.', 'Why?', 'Red.')},
        {'videos': [['a.jpg']], 'messages': messages('<video>Go?', 'No.', 'Why?', 'Red.')},
        {
            'messages': messages(
                [{'type': 'image', 'image': 'a.jpg'}, {'type': 'text', 'text': 'Go?'}],
                *('No.', 'Why?', 'Red.'),
            )
        },
    ],
)
def test_each_spelling_gives_one_record_an_answer(tmp_path, row):
    first, second = read(tmp_path, {'id': 'x', 'speed': 3, **row})
    assert (first.id, first.question, first.references) == ('x:1', 'Go?', ['No.'])
    assert (second.history, second.follows) == ([('Go?', 'No.')], 'x:1')
    assert first.footage.images == second.footage.images == (f'{tmp_path}/a.jpg',)
    assert second.fields == {'speed': 3}


def test_a_turn_does_not_see_a_later_turns_image(tmp_path):
    turns = messages('<image>Go?', 'No.', '<image>And now?', 'Yes.')
    records = read(tmp_path, {'images': ['a.jpg', 'b.jpg'], 'messages': turns})
    assert [len(record.footage.images) for record in records] == [1, 2]


def test_roles_in_any_case(tmp_path):
    turns = [{'role': role, 'content': role} for role in ('System', 'HUMAN', 'Assistant')]
    (record,) = read(tmp_path, {'messages': turns})
    assert (record.question, record.references) == ('System\nHUMAN', ['Assistant'])


PARTS = [  # None is an image
    ([None, 'Speed: 30', '5 cars. Safe?'], 'Speed: 30\n5 cars. Safe?', None),
    (['Look', None, None, 'Go?'], 'Look\nGo?', None),
    (['Front:', None, 'Back: ', None, 'Which?'], 'Which?', ['Front:', 'Back:']),
    (['Which? Front:', None, 'Back:', None], 'Which?', ['Front:', 'Back:']),
    ([None, 'and then', None, 'Why?'], 'Why?', ['', 'and then']),
    (['Is', None, 'like', None, '?'], 'Is\nlike\n?', ['Is', 'like']),
]


@pytest.mark.parametrize(('parts', 'question', 'labels'), PARTS)
def test_text_parts_are_lines_and_names_stay_with_their_images(tmp_path, parts, question, labels):
    image = {'type': 'image', 'image': 'a.jpg'}
    content = [image if part is None else {'type': 'text', 'text': part} for part in parts]
    (record,) = read(tmp_path, {'messages': messages(content, 'No.')})
    assert (record.question, record.fields.get('frame_labels')) == (question, labels)


def test_system_text_repeated_ids_and_a_mere_mention_are_kept(tmp_path):
    turns = [{'role': 'system', 'content': 'Be brief.'}, *messages('What is <image>?', 'A tag.')]
    records = read(tmp_path, *[{'id': 1, 'messages': turns}] * 2)
    assert [record.id for record in records] == ['1', '1#2']
    assert records[0].question == 'Be brief.\nWhat is <image>?'


@pytest.mark.parametrize(
    ('row', 'message'),
    [
        ({'conversations': llava('<image>\nGo?', 'No.')}, 'no image or video'),
        ({'conversations': llava('Go?', 'No.')[::-1]}, "'gpt' stands where the user's is due"),
        ({'conversations': llava('Go?', 'No.', 'Why?')}, '"answer" is missing'),
        ({'messages': messages('<image>Go?', 'No.')}, 'no image or video'),
        ({'img': 'a.jpg', 'messages': messages('Go?', 'No.')}, '"img" is not read'),
        ({'conversations': 'Go?'}, 'must list the turns'),
        (
            {'image': 'https://example.com/a.jpg', 'conversations': llava('Go?', 'No.')},
            'not fetched',
        ),
        ({'videos': ['a.mp4', 'b.mp4'], 'conversations': llava('Go?', 'No.')}, 'one video'),
    ],
)
def test_a_bad_conversation_is_named(tmp_path, row, message):
    path = write_json(tmp_path / 't.json', [{'conversations': llava('Go?', 'No.')}, row])
    with pytest.raises(UserError, match=rf't\.json, item 2.*{message}'):
        read_records(path, needs_files=False)


def test_real_conversations():
    file = RecordFile(real_data('llava_format') / 'fastchat_dummy_conversation.json')
    assert (file.format, sum(r.follows is None for r in file.records())) == ('llava', 500)
    records = read_records(real_data('drivelm') / 'test_llama.json')
    assert len(records) == 66
    assert {len(record.footage.cameras) for record in records} == {6}
    assert not any('<image>' in record.question for record in records)
