import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hopmm.findings import Finding
from hopmm.findings.geometry import SECTORS, sectors_of
from hopmm.findings.masks import split_label_map
from hopmm.findings.merging import merge_findings
from hopmm.findings.vocabulary import Role, role_of
from hopmm.findings.wording import Scene, describe_scene
from hopmm.structures import Frame

PIXELS = np.zeros((8, 8, 3), np.uint8)


def told(*findings, horizon=0.5, fits=lambda _: True):
    return describe_scene([Scene(Frame(PIXELS), findings)], 0, horizon, fits)


def area(label, rows, columns):
    mask = np.zeros((100, 100), bool)
    mask[slice(*rows), slice(*columns)] = True
    return Finding(label, mask=mask)


STREET = [
    area('sky', (0, 30), (0, 100)),
    area('road', (50, 100), (20, 100)),
    area('sidewalk', (50, 100), (0, 20)),
    area('tree', (30, 50), (62, 100)),
    Finding('traffic light', box=(0.52, 0.1, 0.55, 0.2), attributes=('red',)),
    Finding('person', box=(0.42, 0.45, 0.45, 0.55)),
    Finding('car', box=(0.62, 0.5, 0.78, 0.7)),
    Finding('person', box=(0.05, 0.4, 0.15, 0.9)),
]


def test_a_street_is_told_from_the_nearest_road_user_to_the_sky():
    assert told(*STREET) == (
        ' Detected: person on the left edge, person left of center; 2 in all;'
        ' nearest person: very near, on the sidewalk; another person on the road.'
        ' car on the right; nearest car: near, on the road.'
        ' traffic light right of center; nearest traffic light: red. tree on the right edge.'
        ' road on the left, road in the center, road on the right edge. sidewalk on the left edge.'
        ' sky on the left edge, sky in the center, sky on the right edge.'
    )
    assert told() == ' Detected: nothing.'


@given(st.permutations(STREET), st.integers(70, 480))
def test_a_budget_keeps_the_start_whatever_the_order_and_says_that_more_is_left(findings, most):
    whole, text = told(*STREET), told(*findings, fits=lambda text: len(text) <= most)
    assert len(text) <= most
    if len(whole) <= most:
        assert text == whole
    else:
        assert text.endswith('. And more.') and whole.startswith(text.removesuffix('. And more.'))


@pytest.mark.parametrize(
    ('bottom', 'horizon', 'word'),
    [
        (0.8, 0.5, 'very near'),
        (0.65, 0.5, 'near'),
        (0.58, 0.5, 'mid-range'),
        (0.52, 0.5, 'distant'),
        (0.65, 0.25, 'very near'),
    ],
)
def test_nearness_follows_from_how_far_below_the_horizon_it_stands(bottom, horizon, word):
    car = Finding('car', box=(0, 0.2, 0.1, bottom))
    assert told(car, horizon=horizon) == f' Detected: car on the left edge; nearest car: {word}.'


def test_measured_distances_order_the_objects_and_each_is_told():
    low, high = (0.0, 0.5, 0.1, 0.9), (0.9, 0.5, 1.0, 0.6)
    assert told(
        Finding('van', box=low, distance=30.4), Finding('van', box=high, distance=4.25)
    ) == (
        ' Detected: van on the left edge, van on the right edge; 2 in all;'
        ' nearest van on the right edge: 4.2 m away. Another van on the left edge: 30 m away.'
    )


@pytest.mark.parametrize(
    ('box', 'distances', 'motion'),
    [
        ((0.22, 0.45, 0.38, 0.65), (None, None), 'approaching'),
        ((0.27, 0.52, 0.33, 0.58), (None, None), 'receding'),
        ((0.3, 0.5, 0.4, 0.6), (None, None), 'moving right'),
        ((0.25, 0.5, 0.35, 0.6), (None, None), 'keeping its place'),
        ((0.21, 0.5, 0.31, 0.6), (20, 17), 'approaching at 6.0 m/s, moving left'),
    ],
)
def test_a_track_moves_from_the_last_frame_of_its_own_camera(box, distances, motion):
    before = Finding('car', box=(0.25, 0.5, 0.35, 0.6), track=7, distance=distances[0])
    clip = [
        Scene(Frame(PIXELS, 1.0, 'front'), [before, Finding('car', box=(0, 0, 1, 0.5), track=8)]),
        Scene(Frame(PIXELS, 1.2, 'back'), [Finding('car', box=(0.9, 0.1, 1, 1), track=7)]),
        Scene(
            Frame(PIXELS, 1.5, 'front'), [Finding('car', box=box, track=7, distance=distances[1])]
        ),
    ]
    text = describe_scene(clip, 2, 0.5, lambda _: True)
    assert text.startswith(
        ' Detected by front: car on the left; nearest car: #7, '
    ) and text.endswith(f', {motion}.')
    assert describe_scene(clip, 1, 0.5, lambda _: True).endswith('#7, very near.')


@given(st.integers(0, 99), st.integers(1, 100))
def test_a_box_and_its_mask_lie_in_the_sectors_that_they_reach(left, width):
    right = min(left + width, 100)
    reached = {n for n, (start, end) in SECTORS.items() if left < 100 * end and right > 100 * start}
    covered = {
        n for n, (start, end) in SECTORS.items() if left <= 100 * start and right >= 100 * end
    }
    box = Finding('car', box=(left / 100, 0, right / 100, 1))
    for finding in (box, area('car', (0, 10), (left, right))):
        assert sectors_of(finding) and covered <= sectors_of(finding) <= reached


@given(st.integers(0, 2**32 - 1))
def test_a_label_maps_findings_cover_each_named_pixel_once(seed):
    labels = np.random.default_rng(seed).integers(0, 4, (6, 9))
    findings = split_label_map(labels, lambda number: str(number) if number else None)
    assert (sum(int(f.label) * f.mask for f in findings) == labels).all()
    assert all(f.box == Finding('', mask=f.mask).bounds for f in findings)


@pytest.mark.parametrize(
    ('label', 'role'),
    [
        ('human.pedestrian.adult', Role.ROAD_USER),
        ('Bus Lane', Role.GROUND),
        ('bus', Role.ROAD_USER),
        ('trafficCones', Role.OBSTACLE),
        ('road sign', Role.SIGNAL),
        ('vehicle.bus.rigid', Role.ROAD_USER),
        ('bus stop', Role.UNKNOWN),
        ('road works', Role.UNKNOWN),
        ('ego vehicle', Role.BACKGROUND),
        ('Gabelstapler', Role.UNKNOWN),
    ],
)
def test_a_label_is_known_by_its_last_word(label, role):
    assert role_of(label) == role


def test_one_finding_that_serves_two_frames_shows_no_motion():
    car = Finding('car', box=(0.25, 0.5, 0.35, 0.9), track=7, time=1.0)
    clip = [Scene(Frame(PIXELS, time), [car]) for time in (0.9, 1.3)]
    assert describe_scene(clip, 1, 0.5, lambda _: True).endswith('#7, very near.')


def test_an_area_gives_way_to_the_objects_in_it_whichever_source_is_first():
    cars = [Finding('car', box=(n / 10, 0.5, n / 10 + 0.1, 0.7), distance=n) for n in (1, 2, 3)]
    areas = [area('car', (50, 70), (10, 40)), area('car', (50, 60), (80, 90)), STREET[1]]
    for first, second in ((cars, areas), (areas, cars)):
        assert set(merge_findings(first, second)) == {*cars, *areas[1:]}
