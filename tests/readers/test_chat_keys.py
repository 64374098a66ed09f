"""What ms-swift, LLaMA-Factory and OpenAI's format let a row, a message and a part carry."""

import pytest

from hopmm import UserError
from hopmm.readers import RecordFile, read_records
from hopmm.readers.table import write_table
from tests.helpers import write_rows
from tests.readers.test_conversations import messages, read


def asked(question='Go?', answer='No.', **keys):
    """One exchange, with `keys` on its answer."""
    first, second = messages(question, answer)
    return {'messages': [first, {**second, **keys}]}


def names(record):
    return [file.rpartition('/')[2] for file in record.footage.files]


@pytest.mark.parametrize(
    'mark', [{'loss': False}, {'weight': 0}, {'loss_weight': 0.0}, {'loss_scale': 0}]
)
def test_an_answer_not_to_be_learnt_is_history_only(tmp_path, mark):
    turns = messages('A?', 'a', 'B?', 'bad', 'C?', 'c', 'D?', 'd', 'E?', 'bad')
    for index in (0, 3, 9):  # on a question it means nothing
        turns[index].update(mark)
    file = RecordFile(write_rows(tmp_path / 't.jsonl', [{'id': 'x', 'messages': turns}]))
    records = list(file.records())
    assert [(r.id, r.references, r.follows) for r in records] == [
        ('x:1', ['a'], None),
        ('x:3', ['c'], None),
        ('x:4', ['d'], 'x:3'),
    ]
    assert records[2].history == [('A?', 'a'), ('B?', 'bad'), ('C?', 'c')]
    assert list(file.notes.values()) == [2]
    write_table(tmp_path / 'table.jsonl', records)
    assert read_records(tmp_path / 'table.jsonl')[2].history == records[2].history


@pytest.mark.parametrize(
    ('row', 'named'),
    [
        ({**asked(), 'label': False}, '"label"'),
        ({**asked(), 'label': 0}, '"label"'),
        ({**asked(), 'kto_tag': 'false'}, '"kto_tag"'),
        ({**asked(), 'extra_info': '{"kto_labels": [false]}'}, '"extra_info"'),
        ({**asked(), 'tools': '[{"name": "brake"}]'}, '"tools"'),
        ({**asked(), 'audios': ['a.wav']}, '"audios"'),
        ({**asked(), 'history': [['A?', 'a']]}, '"history"'),
        ({**asked(), 'image': 'a.jpg', 'images': ['b.jpg']}, '"image" and "images"'),
        ({**asked(), 'conversations': messages('Other?', 'No.')}, 'differ'),
        ({'messages': messages('Go?'), 'chosen': {'value': 'No.'}}, '"chosen"'),
        ({'input': asked(), 'preferred_output': []}, '"preferred_output"'),
        ({'instruction': 'Go?', 'output': 'No.'}, '"instruction"'),
        ({'question': 'Go?', 'answer': 'Yes.', 'kto_tag': False}, '"kto_tag"'),
        ({'question': 'Where?', 'answer': '<bbox>', 'objects': {'bbox': [[1, 2]]}}, '"objects"'),
        ({**asked('Where?', '<bbox>'), 'objects': {'bbox': [[1, 2]]}}, '"objects"'),
        ({'question': 'Go?', 'answer': 'Yes.', 'KTO_TAG': 'FALSE'}, '"kto_tag"'),
        ({'question': 'Go?', 'answer': 'No.', **asked(loss=False)}, '"messages"'),
        ({'question': 'Go?', 'video': {'path': 'v.mp4', 'video_start': 8}}, 'video_start'),
        ({**asked(), 'Label': [False]}, '"label"'),
        ({**asked(), 'loss_scale': 'last_round'}, '"loss_scale"'),
        ({**asked(), 'chat_template_kwargs': '{"response_prefix": "So"}'}, '"response_prefix"'),
        ({**asked([{'type': 'image', 'image': 'b.jpg'}]), 'images': ['a.jpg']}, 'different files'),
        (asked([{'type': 'text', 'content': 'Go?'}]), '"content"'),
        (asked('<img src="a.jpg">Go?'), 'img src'),
        (asked('[IMG]Go?'), 'IMG'),
        (asked('<|AUDIO|>Go?'), 'AUDIO'),
        (asked(label=False), '"label"'),
        (asked(loss_weight=0.5), '"loss_weight"'),
        (asked(tool_calls=[{'id': 'a'}]), '"tool_calls"'),
        (asked(reasoning_content='It is red.'), '"reasoning_content"'),
        (asked(images=['a.jpg']), '"images"'),
        (asked(answer=[{'type': 'text', 'text': 'No.', 'loss': False}]), '"loss"'),
        (asked(answer=[{'type': 'reasoning', 'value': 'Red.'}]), 'reasoning'),
        (asked(answer=[{'type': 'image', 'image': 'a.jpg'}]), 'answers are text only'),
        (asked('<audio>Go?'), '<audio>'),
        (asked('<img>a.jpg</img>Go?'), '<img>'),
        (asked('<|image_1|>Go?'), 'image_1'),
        ({**asked('<image>Go?'), 'system': 'Be brief.'}, '<image>'),
        (asked('Look.\n<image>\nGo?'), '<image>'),
        ({'messages': messages('<image>A?', 'a', '<video>B?', 'b'), 'image': 'a.jpg'}, '<video>'),
    ],
)
def test_a_key_that_cannot_be_honoured_is_refused_by_name(tmp_path, row, named):
    with pytest.raises(UserError, match=f'line 1: .*{named}'):
        read(tmp_path, row)


@pytest.mark.parametrize('layout', [asked(), {'question': 'Go?', 'answer': 'No.'}])
@pytest.mark.parametrize(
    'mark',
    [
        *({'train': value} for value in (False, 0, 'no', 'FALSCH', 'skip')),
        *({'label': value} for value in (False, 'FALSE', -1, '-1.0')),
        *({'weight': 0}, {'weight': '0,00'}, {'loss': False}, {'loss_weight': 0.5}),
    ],
)
def test_a_row_not_to_be_learnt_is_refused_in_either_layout(tmp_path, layout, mark):
    with pytest.raises(UserError, match=f'line 1: "{next(iter(mark))}"'):
        read(tmp_path, {**layout, **mark})


def test_a_tables_classes_and_measures_are_no_verdicts(tmp_path):
    marks = [{'label': 0}, {'label': 'no'}, {'weight': 1500}, {'train': 'TRUE'}, {'train': None}]
    rows = [{'question': 'Go?', 'answer': 'No.', **mark} for mark in marks]
    path = write_rows(tmp_path / 't.jsonl', [*rows, {'question': 'Go?', 'label': -1}])
    records = read_records(path, needs_files=False, needs_answers=False)
    assert [record.fields for record in records] == [*marks, {'label': -1}]


def test_harmless_keys_travel_as_fields_or_are_noted(tmp_path):
    fields = {'label': True, 'rejected_response': 'Yes.', 'tools': '[]', 'objects': ['car']}
    row = asked(answer='<bbox>1, 2</bbox>', weight=1, tool_calls=None, name='a', rating=5)
    file = RecordFile(write_rows(tmp_path / 't.jsonl', [{**row, **fields}]))
    (record,) = file.records()
    assert (record.references, record.fields) == (['<bbox>1, 2</bbox>'], fields)
    assert dict(file.notes) == {'messages with "rating", which is not read': 1}


@pytest.mark.parametrize(
    'field',
    [{'Label': 0}, {'videos': ['v.mp4']}, asked(), {'findings': 'lables'}],
)
def test_a_table_notes_a_field_that_may_have_been_meant_to_count(tmp_path, field):
    row = {'image': {'bytes': None, 'path': 'a.jpg'}, 'question': 'Go?', 'answer': 'No.', **field}
    file = RecordFile(write_rows(tmp_path / 't.jsonl', [row]))
    (record,) = file.records(needs_files=False)
    (note,) = file.notes
    assert (names(record), record.fields) == (['a.jpg'], field)
    assert f'"{next(iter(field)).lower()}"' in note


def test_other_spellings_of_parts_and_of_the_system_message(tmp_path):
    text = {'type': 'text', 'value': 'Go?'}
    row = asked([{'type': 'image_url', 'value': 'a.png'}, text], [{**text, 'value': 'No.'}])
    developer = {'role': 'developer', 'content': 'Be brief.'}
    rows = {**row, 'system_prompt': 'Be brief.'}, {'messages': [developer, *row['messages']]}
    for record in read(tmp_path, *rows):
        assert (record.question, record.references) == ('Be brief.\nGo?', ['No.'])
        assert names(record) == ['a.png']


def test_each_placeholder_takes_a_file_of_its_kind(tmp_path):
    turns = messages('<video>A?', 'a', '<image>B?', 'b')
    row = {'messages': turns, 'videos': [['f0.png', 'f1.png']], 'images': ['map.png']}
    first, second = map(names, read(tmp_path, row))
    assert (first, second) == (['f0.png', 'f1.png'], ['f0.png', 'f1.png', 'map.png'])


@pytest.mark.parametrize(
    'row',
    [
        {**asked(), 'videos': ['v.mp4'], 'video_start': 8, 'video_end': 10},
        {**asked(), 'video': 'v.mp4', 'chat_template_kwargs': {'video_start': 8, 'video_end': 10}},
        {
            'video': 'v.mp4',
            'question': 'Go?',
            'answer': 'No.',
            'chat_template_kwargs': '{"video_start": 8, "video_end": 10}',
        },
        {**asked(), 'videos': [{'video': 'v.mp4', 'video_start': 8, 'video_end': 10}]},
        asked(
            [
                {'type': 'video', 'video': 'v.mp4', 'start': 8, 'duration': 2},
                {'type': 'text', 'text': 'Go?'},
            ]
        ),
        {'video': 'v.mp4', 'question': 'Go?', 'answer': 'No.', 'Video Start': 8, 'end': 10},
        {'video': 'v.mp4', 'question': 'Go?', 'answer': 'No.', 'start': '0:08,000', 'duration': 2},
    ],
)
def test_each_spelling_of_a_stretch(tmp_path, row):
    (record,) = read(tmp_path, row)
    write_table(tmp_path / 'table.jsonl', [record])
    (converted,) = read_records(tmp_path / 'table.jsonl', needs_files=False)
    assert record.footage[1:4] == converted.footage[1:4] == (f'{tmp_path}/v.mp4', 8, 10)


@pytest.mark.parametrize('layout', [asked(), {'question': 'Go?', 'answer': 'No.'}])
@pytest.mark.parametrize(
    'times',
    [
        {'start': 2, 'stop': 4},
        {'start': 2, 'length': 2},
        {'start': 2, 'duration_ms': 2000},
        {'start': 2, 'video_start': 3},
        {'end': 4, 'duration': 2},
        {'clipStartSec': 2},
        {'starttime': '0:02'},
        {'from': 2},
        {'t0': 2},
        {'timestamp': 2.5},
        {'start_frame': 50},
        {'segment': [2, 4]},
        {'Action start': 8},
        {'start': 2, 'end_of_braking': 4},
        {'starting_time': 2},
        {'first_frame': 50},
        {'frame_indices': [1, 5]},
        {'tmin': 2},
        {'meta': {'start': 2, 'end': 4}},
        {'start': 10**400},
    ],
)
def test_a_time_that_is_not_understood_is_refused(tmp_path, layout, times):
    with pytest.raises(UserError, match=f'line 1: "{list(times)[-1]}"'):
        read(tmp_path, {**layout, 'video': 'v.mp4', **times})


def test_other_columns_beside_a_video_stay_fields(tmp_path):
    fields = {'time': 'night', 'stop_sign': True, 'duration': 'short', 'segment': 3, 'fps': 30}
    fields |= {'timestamp': '2024-05-01 10:00', 'video_length': 40, 'time_to_collision': 2}
    fields |= {'end_speed': 0, 'stop_line_distance': 12.5, 'to': 'lane 2', 'segment_id': '3-4'}
    (record,) = read(tmp_path, {'video': 'v.mp4', 'question': 'Go?', 'answer': 'No.', **fields})
    assert (record.footage.start, record.footage.end, record.fields) == (None, None, fields)
