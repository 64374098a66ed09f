import json
import shutil
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hopmm import UserError
from hopmm.datasets import QADataset
from hopmm.readers import read_records
from tests.helpers import write_rows
from tests.pretrained import real_data

ROW = {'images': [], 'question': 'Go?', 'answer': 'Yes.'}
texts = st.text(
    st.characters(categories=['L', 'N', 'P', 'S', 'Z'], max_codepoint=0x2030), min_size=1
)
trimmed = texts.map(str.strip).filter(bool)


def test_a_row_becomes_a_sample(tmp_path, toy_table):
    (tmp_path / 'frames').mkdir()
    shutil.copy(next(toy_table.parent.glob('images/toy/*')), tmp_path / 'frames' / 'a b.png')
    row = {
        'id': 7,
        'images': ['frames\\a b.png', str(tmp_path / 'frames' / 'a b.png')],
        'question': ' How many? ',
        'answer': [2, 'None'],
        'history': [['Any cars?', 'Yes.']],
        'tag': 'count',
        'speed': 3.5,
    }
    first, second = QADataset(write_rows(tmp_path / 't.jsonl', [row, ROW]))
    assert (first.id, first.question, first.references) == ('7', 'How many?', ['2', 'None'])
    assert (first.tag, first.fields) == ('count', {'speed': 3.5})
    assert first.history == [('Any cars?', 'Yes.')]
    assert [frame.pixels.shape for frame in first.frames] == [(240, 320, 3)] * 2
    assert (second.id, second.frames, second.tag) == ('1', [], None)


@given(
    pairs=st.lists(st.tuples(trimmed, trimmed), min_size=1, max_size=4),
    encoding=st.sampled_from(['utf-8', 'utf-8-sig', 'utf-16']),
    line_end=st.sampled_from(['\n', '\r\n', '\n\n']),
)
def test_text_survives_however_it_is_saved(tmp_path_factory, pairs, encoding, line_end):
    rows = [json.dumps({**ROW, 'question': q, 'answer': a}, ensure_ascii=False) for q, a in pairs]
    path = tmp_path_factory.mktemp('table') / 't.jsonl'
    path.write_bytes(line_end.join(rows).encode(encoding))
    assert [(r.question, *r.references) for r in read_records(path)] == pairs


def test_odd_utf8_is_not_taken_for_windows_1252(tmp_path):
    answers = ['The car\U0001f697', 'x\u200by', '\u8eca\U0001f697a', '\xa7\xb6\u2020']
    for answer in answers:
        text = json.dumps({**ROW, 'answer': answer}, ensure_ascii=False)
        (tmp_path / 't.jsonl').write_text(text, encoding='utf-8')
        assert read_records(tmp_path / 't.jsonl')[0].references == [answer]


@pytest.mark.parametrize(
    ('line', 'message'),
    [
        ({**ROW, 'question': ' '}, '"question" is empty'),
        ({**ROW, 'answer': None}, '"answer" is missing'),
        ({**ROW, 'answer': True}, '"answer" must be text'),
        ({**ROW, 'answer': '\ud800'}, 'broken character'),
        ({**ROW, 'images': ['gone.jpg']}, r'no image .*gone\.jpg'),
        ({**ROW, 'image_path': 'a.jpg'}, '"image_path" is not read'),
        ({**ROW, 'video': 'a.mp4'}, r'no video .*a\.mp4'),
        ({**ROW, 'video': 'a.mp4', 'start': 3, 'end': 2}, 'ends before it starts'),
        ({**ROW, 'images': ['a.jpg'], 'start': 3}, 'there is none'),
        ({**ROW, 'images': ['a.jpg'], 'cameras': ['a', 'b']}, '2 "cameras" for 1 file'),
        ({**ROW, 'images': ['a.jpg'] * 2000}, '2000 frames in one clip, and the limit'),
        ({**ROW, 'question': 'x' * 200_000}, '200000 characters, and the limit'),
        ({**ROW, 'Answer': 'No.'}, '"answer" is given twice'),
        ({**ROW, 'choices': ['Yse.', 'No.']}, 'none of its choices'),
        ({**ROW, 'choices': 'Yes, No'}, '"choices" has only'),
        ({**ROW, 'follows': 'other'}, 'directly above'),
        ({**ROW, 'history': ['Go?']}, 'pairs'),
        ({**ROW, 'history': 3}, 'pairs'),
        ({**ROW, 'id': '0'}, "id '0' is already used"),
        ('{"question": "a", "question": "b"}', '"question" is given twice'),
        ('{"question": "Go?",', 'not JSON'),
        ('[1]', 'not a JSON object'),
    ],
)
def test_a_bad_row_is_named_by_file_and_line(tmp_path, line, message):
    path = tmp_path / 't.jsonl'
    path.write_text(f'{json.dumps(ROW)}\n\n{line if isinstance(line, str) else json.dumps(line)}\n')
    with pytest.raises(UserError, match=rf't\.jsonl, line 3: .*{message}'):
        read_records(path)


def test_a_missing_empty_or_frameless_table_is_refused(tmp_path):
    path = tmp_path / 't.jsonl'
    with pytest.raises(UserError, match='HOPMM_DATA'):
        read_records(path)
    with pytest.raises(UserError, match='no rows'):
        read_records(write_rows(path, []))
    with pytest.raises(UserError, match='no row has "images"'):
        read_records(write_rows(path, [{'path': 'a.jpg', 'question': 'Go?', 'answer': 'No.'}]))


@pytest.mark.parametrize(('split', 'size'), [('train', 1616), ('val', 266), ('test', 848)])
def test_camvid_qa(split, size):
    dataset = QADataset(real_data('camvid') / f'qa_{split}.jsonl')
    answers = Counter(dataset.get_data_info(i)['references'][0] for i in range(len(dataset)))
    assert answers == {'Yes.': size // 2, 'No.': size // 2}
    assert dataset[0].frames[0].pixels.shape == (360, 480, 3)
