from collections import Counter

import pytest

from hopmm import UserError
from hopmm.datasets import QADataset
from hopmm.readers import Problem, Record, RecordFile, read_records
from hopmm.readers.table import write_table
from tests.layouts import (
    number_of,
    write_drama,
    write_drivegpt4,
    write_drivelm,
    write_lingoqa,
    write_video,
)
from tests.pretrained import real_data


@pytest.mark.parametrize('zipped', [False, True])
def test_lingoqa_has_two_references_a_question(tmp_path, zipped):
    write_lingoqa(tmp_path / 'Evaluation' / 'val.parquet', zipped)
    samples = list(QADataset(tmp_path / 'evaluation' / 'val.parquet'))
    assert [s.references for s in samples] == [['None.', 'No\xa0cars.'], ['2', 'Two.']] * 3
    assert [number_of(frame.pixels) for frame in samples[2].frames] == [10, 11, 12, 13, 14]
    assert len({sample.id for sample in samples}) == 6 and samples[2].clip == f'{1:032x}'


def test_lingoqas_training_rows_all_stay_samples(tmp_path):
    assert len(read_records(write_lingoqa(tmp_path / 'train.parquet'))) == 12


def test_drama_is_cut_in_file_order_after_counting_rows_without_a_caption(tmp_path):
    file = RecordFile(write_drama(tmp_path))
    records = list(file.records())
    assert dict(file.notes) == {'rows without a caption, left out': 4}
    parts = [read_records(file.path, split=split) for split in ('train', 'val', 'test')]
    assert list(map(len, parts)) == [14, 3, 3] and [r for part in parts for r in part] == records
    sample = QADataset(file.path)[0]
    assert (sample.id, sample.drive) == ('drive_0/clip_1/frame_000001.png', 'drive_0')
    assert (len(sample.frames), sample.fields['Risk']) == (5, 'Yes')


def test_drivegpt4s_conversations_find_their_frames_and_difficulty(tmp_path):
    records = read_records(write_drivegpt4(tmp_path))
    assert [r.tag for r in records[::3]] == ['Easy'] * 2 + ['Medium'] * 2 + ['Hard'] * 2
    assert [r.fields['turn'] for r in records[:3]] == ['action', 'justification', 'control']
    assert (records[0].question, len(records[0].footage.images)) == ('What now?', 8)


def write_bddx_csv(folder):
    write_video(folder / 'videos' / 'train' / 'a-1.mp4')
    parts = ('start', 'end', 'action', 'justification')
    lines = [
        ','.join(['Input.Video', *(f'Answer.{slot}{part}' for slot in (1, 2) for part in parts)]),
        'https://example.com/train/a-1.mov,0,5,The car stops,for a bus.,5,10,It turns,to park.',
        ',,,,,,,,',
        'https://example.com/train/b-2.mov,3,3,The car stops,for a bus.,,,,',
    ]
    (folder / 'train.txt').write_text('7_a-1\n')
    (folder / 'a.csv').write_text('\r\n'.join(lines))
    return folder / 'a.csv'


def test_bddxs_csv_gives_stretches_of_the_listed_videos(tmp_path):
    samples = list(QADataset(write_bddx_csv(tmp_path), split='train'))
    assert [sample.tag for sample in samples] == ['Easy', 'Easy', 'Hard', 'Hard']
    assert [number_of(frame.pixels) for frame in samples[3].frames] == [55, 65, 75, 85, 95]
    assert samples[3].history == [(samples[2].question, 'It turns')]
    with pytest.raises(UserError, match=r'a\.csv, line 4, slot 1: .*has no length'):
        read_records(tmp_path / 'a.csv')


@pytest.mark.parametrize(
    ('write', 'split'),
    [
        (lambda folder: write_lingoqa(folder / 'val.parquet', zipped=True), None),
        (write_drama, None),
        (write_drivegpt4, None),
        (write_bddx_csv, 'train'),
    ],
)
def test_a_converted_file_reads_as_the_same_records(tmp_path, write, split):
    records = read_records(write(tmp_path), split=split)
    write_table(tmp_path / 'table.jsonl', records)
    for old, new in zip(records, read_records(tmp_path / 'table.jsonl'), strict=True):
        assert new._replace(origin=old.origin, history=list(new.history)) == old._replace(
            history=list(old.history)
        )


def test_the_real_bddx_csv():
    path = real_data('bddx') / 'BDD-X-Annotations_v1.csv'
    entries = list(RecordFile(path).entries(needs_files=False))
    causes = [entry.cause for entry in entries if isinstance(entry, Problem)]
    assert sum('ends before' in cause for cause in causes) == 9
    assert sum('has no length' in cause for cause in causes) == 112
    assert len(causes) == 9 + 112 + 24
    assert sum(isinstance(entry, Record) for entry in entries) == 2 * (26_545 - len(causes))
    test = RecordFile(path, split='test').entries(needs_files=False)
    listed = {line.partition('_')[2] for line in path.with_name('test.txt').read_text().split()}
    described = {entry.drive for entry in entries if isinstance(entry, Record)}
    assert {entry.drive for entry in test if isinstance(entry, Record)} == listed & described


def test_the_real_bddx_conversations():
    path = real_data('bddx') / 'ragdriver_conversation_bddx_eval_v1.json'
    tags = Counter(r.tag for r in read_records(path, needs_files=False) if r.follows is None)
    assert tags == {'Easy': 1311, 'Medium': 421, 'Hard': 391}


def test_drivelms_validation_images_are_found_where_their_archive_unpacks(tmp_path):
    path = write_drivelm(tmp_path).with_name('v1_1_val_nus_q_only.json')
    before = QADataset(path)[0].frames
    (tmp_path / 'nuscenes/samples').rename(tmp_path / 'val_data')
    assert [f.digest for f in QADataset(path)[0].frames] == [f.digest for f in before]
    (tmp_path / 'val_data/CAM_BACK/0.jpg').unlink()
    with pytest.raises(UserError, match='nuscenes/samples/CAM_BACK/0'):
        QADataset(path)


def test_the_real_drivelm_sample():
    path = real_data('drivelm') / 'train_sample.json'
    records = read_records(path)
    assert (len(records), len({record.clip for record in records})) == (790, 9)
    assert len({(record.clip, record.question) for record in records}) == 790 - 17
    frames = QADataset(path)[0].frames
    assert [frame.pixels.shape for frame in frames] == [(900, 1600, 3)] * 6
    assert [frame.camera for frame in frames[::3]] == ['CAM_FRONT', 'CAM_BACK']
