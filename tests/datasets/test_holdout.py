import pytest
from hypothesis import given
from hypothesis import strategies as st

from hopmm.config.loading import load_config
from hopmm.datasets.building import build_dataset
from hopmm.datasets.dataset import records_of
from hopmm.datasets.selection import hold_out
from hopmm.media import Footage
from tests.helpers import record, write_rows


def windows(lengths, stride=1):
    return [
        record(f'{video}-{n}')._replace(
            footage=Footage.of([f'{video}.mp4'], n * stride, n * stride + 4)
        )
        for video, length in enumerate(lengths)
        for n in range(length)
    ]


def parts(records, share, seed=0):
    held, gap = hold_out(records, share, seed)
    training = [each for row, each in enumerate(records) if row not in held | gap]
    return training, [records[row] for row in sorted(held)]


@given(
    st.lists(st.integers(1, 80), min_size=1, max_size=12),
    st.sampled_from([1, 4, 20]),
    st.sampled_from([0.05, 0.2]),
    st.integers(0, 9),
)
def test_no_window_is_trained_on_near_one_that_is_held_out(lengths, stride, share, seed):
    records = windows(lengths, stride)
    training, held = parts(records, share, seed)
    assert len(training) > len(records) / 3
    for a in (each.footage for each in training):
        assert all(a.video != b.footage.video or a.end + 5 <= b.footage.start for b in held)


def test_many_videos_are_held_out_whole_and_few_as_a_block_of_time():
    training, held = parts(windows([30] * 12), 0.05)
    assert (len(training), len(held), len({each.footage.video for each in held})) == (330, 30, 1)
    training, held = parts(windows([400]), 0.05)
    assert [each.footage.start for each in held] == list(range(380, 400))
    assert [each.footage.start for each in training] == list(range(370))


def test_a_short_video_is_all_trained_on():
    assert hold_out(windows([6]), 0.05, 0) == (set(), set())


def test_frames_of_one_drive_get_a_gap_in_the_order_of_their_names():
    frames = [Footage.of([f'f{n}.jpg', f'f{n + 1}.jpg']) for n in range(100)][::-1]
    training, held = parts(
        [record(f.files[0], drive='a')._replace(footage=f) for f in frames], 0.05
    )
    assert {each.id for each in held} == {f'f{n}.jpg' for n in range(95, 100)}
    assert {each.id for each in training} == {f'f{n}.jpg' for n in range(90)}


def test_a_tiny_group_does_not_stand_for_the_whole_share():
    assert all(len(parts(windows([180] * 5 + [4]), 0.05, seed)[1]) >= 180 for seed in range(12))


def test_a_block_of_time_has_every_cameras_view():
    names = [f'{camera}/{n:04d}.jpg' for camera in ('front', 'left') for n in range(100)]
    _, held = parts([record(n, drive='a')._replace(footage=Footage.of([n])) for n in names], 0.05)
    assert {each.id for each in held} == {*names[95:100], *names[195:]}


def test_copies_of_an_image_stay_together(tmp_path):
    records = []
    for number in range(80):
        (path := tmp_path / f'{number}.png').write_text(str(number % 20))
        records.append(record(number)._replace(footage=Footage.of([str(path)])))
    _, held = parts(records, 0.1)
    assert len(held) == 8 and len({int(each.id) % 20 for each in held}) == 2


@pytest.fixture
def drives(tmp_path):
    rows = [dict(images=[], question=f'{n}?', answer='No.', drive=f'd{n % 20}') for n in range(200)]
    table = str(write_rows(tmp_path / 'train.jsonl', rows))
    return {f'{stage}_dataloader.dataset.ann_file': table for stage in ('train', 'val')}


def test_the_custom_recipe_validates_on_drives_that_it_does_not_train_on(drives):
    cfg = load_config('custom', drives)
    training, held = (records_of(build_dataset(cfg, stage)) for stage in ('train', 'val'))
    assert (len(training), len(held)) == (190, 10)
    assert {each.drive for each in training}.isdisjoint(each.drive for each in held)


def test_a_share_of_the_training_data_still_draws_from_all_drives(drives):
    cfg = load_config('smolvlm-256m_camvid', {**drives, 'train_dataloader.dataset.share': 0.25})
    training = records_of(build_dataset(cfg, 'train'))
    assert len(training) == 50 and len({each.drive for each in training}) > 15
