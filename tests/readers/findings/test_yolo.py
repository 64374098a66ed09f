import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hopmm.errors import UserError
from hopmm.readers.findings.yolo import Habits, read_yolo

BOX, SQUARE = '0.5 0.4 0.5 0.3', '.25 .25 .75 .25 .75 .55 .25 .55'


def read(text, neighbours=''):
    return read_yolo(text, str, Habits.of(map(str.split, neighbours.splitlines())))


@pytest.mark.parametrize(
    ('ending', 'score', 'track'),
    [
        ('', 1, None),
        ('0.75', 0.75, None),
        ('0', 1, '0'),
        ('12', 1, '12'),
        ('0.75 12', 0.75, '12'),
        ('0.75 -1', 0.75, None),
        ('0.75 1', 0.75, '1'),
        ('0.75 1.0', 0.75, '1'),
    ],
)
@pytest.mark.parametrize('shape', [BOX, SQUARE])
def test_a_box_or_polygon_may_end_in_a_score_and_a_track(shape, ending, score, track):
    (finding,) = read(f'2 {shape} {ending}\n', f'0 {shape} .9 3')
    assert (finding.label, finding.score, finding.track) == ('2', score, track)
    assert finding.bounds == pytest.approx((0.25, 0.25, 0.75, 0.55), abs=0.01)


@given(st.integers(0, 2**32 - 1), st.sampled_from(['%g', '%.6f']), st.booleans(), st.booleans())
def test_what_ultralytics_and_cvat_write_is_read_back(seed, style, as_polygons, has_scores):
    random, lines, wanted = np.random.default_rng(seed), [], []
    for number in range(random.integers(1, 6)):
        (x, y), (width, height) = random.uniform(0, 0.7, 2), random.uniform(0.05, 0.29, 2)
        corners = [x, y, x, y + height, x + width, y + height, x + width, y]
        shape = corners if as_polygons else [x + width / 2, y + height / 2, width, height]
        score = random.uniform(0.25, 0.99) if has_scores else 1
        track = [str(number)] * int(random.integers(2))
        numbers = [style % value for value in [*shape, *[score] * has_scores]]
        if not (as_polygons and has_scores and track and number < 2):  # else it needs neighbours
            lines.append(' '.join([str(number), *numbers, *track]))
            wanted.append((str(number), score, *(track or [None]), x, y, x + width, y + height))
    found = read('\n'.join(lines * 2))  # as after a second run
    assert [(f.label, f.score, f.track, *f.bounds) for f in found] == [
        pytest.approx(each, abs=0.01) for each in wanted
    ]


def test_a_polygons_last_1_is_a_corner_if_its_neighbours_show_so():
    line = '0 0.2 0.5 0.7 0.5 0.7 1 0.2 1'
    (finding,) = read(line, '0 0.1 0.1 0.2 0.1 0.2 0.3')
    assert finding.track is None and finding.mask.mean() == pytest.approx(0.25, abs=0.01)
    with pytest.raises(UserError, match='corner or a track'):
        read(line)


@pytest.mark.parametrize('speck', ['1 0.31', '1 0.9 0.7 0.31', '1 0.9 0.7 0.9 0.72 0.31'])
def test_a_contour_of_under_three_points_is_passed_over_only_beside_polygons(speck):
    polygon = f'0 {SQUARE} 0.9'
    assert [f.label for f in read(f'{polygon}\n{speck}')] == ['0'] and read(speck, polygon) == []
    with pytest.raises(UserError, match='line 1'):
        read(speck)


def test_a_person_may_mix_boxes_with_polygons_and_a_rerun_may_differ_slightly():
    assert len(read(f'0 {SQUARE}\n1 {BOX}\n1 0.6 0.61 0.6 0.62')) == 2
    assert [f.score for f in read(f'0 {BOX} 0.7\n0 0.501 0.4 0.5 0.3 0.8')] == [0.8]


@pytest.mark.parametrize('visibility', [[], [2], [0.9]])
@pytest.mark.parametrize('ending', [[], [0.8]])
def test_a_pose_is_refused(visibility, ending):
    joints = np.random.default_rng(0).uniform((0.67, 0.35), (0.73, 0.65), (17, 2)).tolist()
    numbers = [0, 0.7, 0.5, 0.08, 0.32, *(x for xy in joints for x in xy + visibility), *ending]
    with pytest.raises(UserError, match='poses'):
        read(' '.join(map(str, numbers)))


@pytest.mark.parametrize(
    'text',
    [
        f'0 {BOX} nan',
        f'car {BOX}',
        f'0 {BOX}\n1 {BOX} 0.5',
        '0 .5 .5',
    ],
)
def test_what_fits_neither_reading_is_refused(text):
    with pytest.raises(UserError, match=r'line \d: cannot read'):
        read(text)


@pytest.mark.parametrize('hidden', [' 0 0', ' 0 0 0', ' 0 0 0.12'])
def test_a_pose_with_hidden_keypoints_is_refused_and_a_closed_rectangle_is_not(hidden):
    with pytest.raises(UserError, match='poses'):
        read('0 0.85 0.52 0.01 0.05' + hidden * 17)
    assert read('1 0.3 0.4 0.6 0.4 0.6 0.6 0.3 0.6 0.3 0.4')


def test_a_track_in_two_places_is_refused():
    with pytest.raises(UserError, match='0 3 is in 2 places'):
        read(f'0 {BOX} 0.9 3\n0 .1 .2 .1 .1 0.9 3')
