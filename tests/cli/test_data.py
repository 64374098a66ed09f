import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from hopmm.apis.data.rewriting import split_records
from hopmm.cli import main
from hopmm.media import Footage
from hopmm.readers import Record, read_records
from tests.helpers import error_of, output_of, tiny_config, write_rows
from tests.layouts import write_picture, write_video
from tests.pretrained import real_data

ROW = {'images': ['a.png'], 'question': 'Go?', 'answer': 'Yes.'}


def check(capsys, *argv, status):
    return json.loads(output_of(capsys, 'data', 'check', *argv, '--json', status=status))


def test_a_clean_table(toy_table, capsys):
    report = check(capsys, toy_table, status=0)
    assert [report[key] for key in ('format', 'samples', 'clips')] == ['table', 12, 4]
    assert report['commonest_answers']['Red.'] == 4 and report['problems'] == []
    assert report['tokens']['question'] == {'min': 6, 'median': 7, 'p99': 7, 'max': 7}
    assert '12 samples, 4 clips, 4 images' in output_of(capsys, 'data', 'check', toy_table)


def test_every_problem_is_listed_with_its_row(tmp_path, capsys):
    write_picture(tmp_path / 'a.png')
    (tmp_path / 'bad.png').write_text('not a picture')
    changes = [{}, {'images': 'gone.png'}, {'images': 'bad.png'}, {'question': ''}, {'answer': ''}]
    path = write_rows(tmp_path / 't.jsonl', [*({**ROW, **change} for change in changes), 3])
    causes = ['no image', 'cannot read the image', '"question" is empty', '"answer"', 'not a JSON']
    problems = check(capsys, path, status=1)['problems']
    for line, (problem, cause) in enumerate(zip(problems, causes, strict=True), start=2):
        assert problem.startswith(f'{path}, line {line}: {cause}')
    assert len(check(capsys, path, '--quick', status=1)['problems']) == 4


def test_a_model_counts_its_own_tokens_and_finds_a_row_too_long(tmp_path, capsys):
    write_picture(tmp_path / 'a.png')
    path = write_rows(tmp_path / 't.jsonl', [ROW, {**ROW, 'question': 'x' * 5000}])
    tiny_config(path, tmp_path).dump(str(tmp_path / 'tiny.py'))
    report = check(capsys, path, '--model', tmp_path / 'tiny.py', status=1)
    assert report['tokens']['question']['max'] == 5000 < report['tokens']['sample']['max']
    assert len(report['problems']) == 1 and 'the LLM takes 4096' in report['problems'][0]


def test_leakage_by_a_copied_frame_a_video_and_a_drive(tmp_path, capsys):
    shutil.copy(write_picture(tmp_path / 'a.png', 200), tmp_path / 'copy.png')
    write_video(tmp_path / 'v.mp4')
    stretch = {**ROW, 'images': 'v.mp4'}
    train = [{**ROW, 'drive': 'd1'}, {**stretch, 'start': 0, 'end': 5}]
    test = [{**ROW, 'images': 'copy.png', 'drive': 'd1'}, {**stretch, 'start': 4.8, 'end': 7}]
    test.append({**stretch, 'start': 5, 'drive': 'd2'})
    against = write_rows(tmp_path / 'train.jsonl', train)
    report = check(
        capsys, write_rows(tmp_path / 'test.jsonl', test), '--against', against, status=1
    )
    assert report['leakage'] == {
        'frames': [f'{tmp_path}/copy.png'],
        'clips': [],
        'videos': [f'{tmp_path}/v.mp4'],
        'drives': ['d1'],
    }


def test_no_video_is_in_two_parts_and_the_check_would_find_one(tmp_path, capsys):
    rows = []
    for number in range(12):
        (tmp_path / f'{number}.mp4').touch()
        rows += [{**ROW, 'images': f'{number}.mp4', 'start': s, 'end': s + 4} for s in (0, 4, 8)]
    split = ['data', 'split', write_rows(tmp_path / 'all.jsonl', rows)]

    def shared(folder, status):
        test, train = (tmp_path / folder / f'{name}.jsonl' for name in ('test', 'train'))
        return check(capsys, test, '--against', train, '--quick', status=status)['leakage'][
            'videos'
        ]

    assert 'Split by video' in output_of(capsys, *split, tmp_path / 'whole')
    parts = [read_records(path) for path in (tmp_path / 'whole').glob('*.jsonl')]
    assert sum(len({each.footage.video for each in part}) for part in parts) == 12
    output_of(capsys, *split, tmp_path / 'cut', '--by', 'clip')
    assert shared('cut', 1) and not shared('whole', 0)


def test_what_decoding_notes_is_counted_and_named(tmp_path, capsys):
    for name in 'ab':
        Image.fromarray(np.full((8, 8), 4000, np.uint16)).save(tmp_path / f'{name}.png')
    write_video(tmp_path / 'v.mp4', frames=50)
    rows = [ROW, {**ROW, 'images': ['a.png', 'b.png']}, {**ROW, 'images': 'v.mp4', 'end': 9}]
    dark, short = check(capsys, write_rows(tmp_path / 't.jsonl', rows), status=0)['notes']
    assert dark.startswith('2 16-bit images') and dark.endswith(f'a.png, {tmp_path}/b.png')
    assert short.startswith('1 videos that are shorter') and short.endswith('v.mp4 (5 s long)')


def test_camvid_leaks_a_drive_and_cannot_be_guessed(capsys):
    train, test = (real_data('camvid') / f'qa_{split}.jsonl' for split in ('train', 'test'))
    report = check(capsys, test, '--against', train, '--quick', status=1)
    assert report['leakage'] == {'frames': [], 'clips': [], 'videos': [], 'drives': ['0001TP']}
    assert (report['samples'], report['blind_accuracy']) == (848, 50)


@given(
    places=st.lists(st.tuples(st.integers(0, 9), st.integers(0, 3)), max_size=40),
    by=st.sampled_from([None, 'drive', 'clip']),
    seed=st.integers(0, 9),
)
def test_a_split_loses_nothing_and_shares_nothing(places, by, seed):
    records = [
        Record(str(n), '', Footage((f'{d}/{c}.jpg',)), 'Go?', [], clip=f'{d}/{c}', drive=str(d))
        for n, (d, c) in enumerate([(0, 0), (1, 0), (2, 0), *places])
    ]
    shares = {'train': 8, 'val': 1, 'test': 1}
    parts = split_records(records, shares, by, seed)
    assert parts == split_records(records, shares, by, seed) and all(parts.values())
    assert sorted(int(r.id) for part in parts.values() for r in part) == list(range(len(records)))
    names = [name for part in parts.values() for name in {getattr(r, by or 'drive') for r in part}]
    assert len(names) == len(set(names))


def test_overlapping_stretches_stay_together_and_a_large_group_goes_to_training():
    starts = [0, 3, 6, 9, 12, 15, 18, 21, 40, 50]
    records = [Record(str(s), '', Footage.of(['v.mp4'], s, s + 4), 'Go?', []) for s in starts]
    for seed in range(8):
        parts = split_records(records, {'train': 8, 'val': 1, 'test': 1}, 'clip', seed)
        assert parts['train'] == records[:8]


def test_split_writes_tables_that_find_their_frames(toy_table, tmp_path, capsys):
    split = ['data', 'split', toy_table, tmp_path / 'parts', '--shares', 75, 0, 25]
    assert 'no "drive"' in error_of(capsys, *split, '--by', 'drive')
    assert 'Split by clip' in output_of(capsys, *split)
    assert [len(read_records(tmp_path / 'parts' / f'{n}.jsonl')) for n in ('train', 'test')] == [
        9,
        3,
    ]
    assert 'exists' in error_of(capsys, *split)


@pytest.mark.parametrize('allowed', [0, 1])
def test_convert_leaves_a_bad_row_out_only_when_told(tmp_path, capsys, allowed):
    (tmp_path / 't.csv').write_text('Image;Question;Answer\na.png;Go?;007\na.png;;No\n')
    paths = [str(tmp_path / name) for name in ('t.csv', 'out.jsonl')]
    assert main(['data', 'convert', *paths, f'--max-bad-rows={allowed}']) == (0 if allowed else 2)
    assert 'line 3: "question" is empty' in capsys.readouterr().err
    assert (tmp_path / 'out.jsonl').exists() == bool(allowed)
