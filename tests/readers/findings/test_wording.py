import re
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hopmm.readers.findings import Finding
from hopmm.readers.findings.geometry import SECTORS, merge_findings, merge_sources, sectors_of
from hopmm.readers.findings.masks import split_label_map
from hopmm.readers.findings.vocabulary import Role, plain_name, role_of
from hopmm.readers.findings.wording import FirstNarrator, Narrator, Observation
from hopmm.structures import Frame

PIXELS = np.zeros((8, 8, 3), np.uint8)


def told(*findings, horizon=0.5, fits=lambda _: True, camera=None, narrator=Narrator):
    scene = Observation(Frame(PIXELS, camera=camera), narrator.reword(list(findings)))
    return narrator([scene], 0, horizon).describe(fits)


def last_of(clip, narrator=Narrator):
    return narrator(clip, len(clip) - 1, 0.5).describe(lambda _: True)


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


@given(st.permutations(STREET), st.integers(46, 480))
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
        Observation(
            Frame(PIXELS, 1.0, 'front'), [before, Finding('car', box=(0, 0, 1, 0.5), track=8)]
        ),
        Observation(Frame(PIXELS, 1.2, 'back'), [Finding('car', box=(0.9, 0.1, 1, 1), track=7)]),
        Observation(
            Frame(PIXELS, 1.5, 'front'), [Finding('car', box=box, track=7, distance=distances[1])]
        ),
    ]
    text = last_of(clip)
    assert text.startswith(
        ' Detected by front: car on the left; nearest car: #7, '
    ) and text.endswith(f', {motion}.')
    assert last_of(clip[:2]).endswith('#7, very near.')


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
    clip = [Observation(Frame(PIXELS, time), [car]) for time in (0.9, 1.3)]
    assert last_of(clip[:2]).endswith('#7, very near.')


def test_an_area_gives_way_to_the_objects_in_it_whichever_source_is_first():
    cars = [Finding('car', box=(n / 10, 0.5, n / 10 + 0.1, 0.7), distance=n) for n in (1, 2, 3)]
    areas = [area('car', (50, 70), (10, 40)), area('car', (50, 60), (80, 90)), STREET[1]]
    for first, second in ((cars, areas), (areas, cars)):
        assert set(merge_findings(first, second)) == {*cars, *areas[1:]}


def test_only_all_the_sources_together_can_say_that_there_is_nothing():
    assert merge_sources([[], []]) == [] and merge_sources([[], None]) is None
    assert merge_sources([None, STREET]) == STREET


@pytest.mark.parametrize(('metres', 'word'), [(5, 'very near'), (10, 'near'), (40, 'distant')])
@pytest.mark.parametrize('feet', [0.4, 0.9])
def test_by_default_nearness_follows_from_size_wherever_the_horizon_is(metres, word, feet):
    height = 0.7 * 1.7 / metres  # a pinhole camera
    person = Finding('person', box=(0.25, feet - height, 0.3, feet))
    assert told(person, horizon=None).endswith(f'nearest person: {word}.')
    renamed = replace(person, label='Passant', source_label='person')
    assert told(renamed, horizon=None).endswith(f'nearest Passant: {word}.')


@pytest.mark.parametrize(
    'finding',
    [
        Finding('widget', box=(0.25, 0.4, 0.3, 0.6)),
        Finding('trafficLight-Red', box=(0.25, 0.1, 0.3, 0.4)),
        Finding('person', box=(0.25, 0.95, 0.3, 1.0)),
        Finding('person', box=(0.25, 0.4, 0.3, 0.6), is_crowd=True),
        replace(area('person', (30, 33), (25, 30)), is_region=True),  # a head above a wall
    ],
)
def test_no_distance_is_told_without_grounds(finding):
    assert not re.search('near\\b|mid-range|distant', told(finding, STREET[1], horizon=None))


@pytest.mark.parametrize(
    ('box', 'seconds'),
    [((0.85, 0.6, 1, 1), 1), ((0.58, 0.55, 0.92, 0.9), 1), ((0.6, 0.5, 0.9, 0.9), 0.1)],
    ids=['cut by the edge', 'behind the bonnet', 'too soon to tell'],
)
def test_no_motion_is_told_without_grounds(box, seconds):
    boxes = {0: (0.6, 0.5, 0.9, 0.9), seconds: box}
    clip = [
        Observation(Frame(PIXELS, t), [Finding('car', box=b, track=7)]) for t, b in boxes.items()
    ]
    assert last_of(clip).endswith('#7, very near.')


@pytest.mark.parametrize('camera', ['CAM_BACK', 'CAM_FRONT_LEFT', 'rear', 'cam2'])
def test_only_a_front_cameras_sides_are_told_as_the_vehicles(camera):
    signs = [Finding('sign', box=(x, 0, x + 0.05, 0.1)) for x in (0.25, 0.52)]
    assert told(*signs, camera=camera).endswith(
        "sign on the image's left, sign right of the image's center; 2 in all."
    )
    assert told(*signs, camera='CAM_FRONT').endswith('on the left, sign right of center; 2 in all.')


@pytest.mark.parametrize(
    ('label', 'words', 'role'),
    [
        ('trafficLight-Red', 'red traffic light', Role.SIGNAL),
        ('human.pedestrian.adult', 'pedestrian', Role.ROAD_USER),
        ('vehicle.construction', 'construction vehicle', Role.ROAD_USER),
        ('vehicle.ego', 'ego vehicle', Role.BACKGROUND),
        ('void--ego-vehicle', 'ego vehicle', Role.BACKGROUND),
        ('marking--symbol--bicycle', 'symbol bicycle marking', Role.GROUND),
        ('movable_object.trafficcone', 'traffic cone', Role.OBSTACLE),
        ('regulatory--no-pedestrians--g1', 'no pedestrians sign', Role.SIGNAL),
        ('traffic_light_pedestrian', 'pedestrian traffic light', Role.SIGNAL),
        ('object--vehicle--on-rails', 'on rails', Role.ROAD_USER),
        ('static_object.bicycle_rack', 'bicycle rack', Role.UNKNOWN),
        ('tool.spade', 'tool spade', Role.UNKNOWN),
        ('BOX_TRUCK', 'box truck', Role.ROAD_USER),
        ('TYPE_VEHICLE', 'vehicle', Role.ROAD_USER),
        ('Person_sitting', 'sitting person', Role.ROAD_USER),
        *((same, same, Role.ROAD_USER) for same in ('SUV', 'e-scooter')),
        *((same, same, Role.UNKNOWN) for same in ('limit 2.5', 'Fußgänger', '行人')),
    ],
)
def test_a_data_sets_class_name_is_told_in_plain_words(label, words, role):
    assert (plain_name(label), role_of(words)) == (words, role)


def test_crowds_and_areas_are_not_counted_and_bookkeeping_is_not_told():
    wide = Finding('sign', box=(0.25, 0, 0.75, 0.1))
    assert told(wide).endswith('; 1 in all.')
    assert 'many' not in told(replace(wide, label='crowd barrier', attributes=('iscrowd 0.0',)))
    for crowd in (dict(is_crowd=True), dict(attributes=('crowd',)), dict(label='sign group')):
        assert told(replace(wide, **crowd)).endswith('; many.')
    assert told(replace(wide, is_region=True)).endswith('sign on the right.')
    notes = ('objectId 17', 'uuid x', 'ref 3fa85f64', 'occluded False', 'bent true', 'limit 50')
    assert told(replace(wide, attributes=notes)).endswith('nearest sign: bent, limit 50.')
    assert told(replace(wide, label='DontCare')) == ' Detected: nothing.'


def test_the_first_wording_stays_as_stored_models_learnt_it():
    light = Finding(
        'trafficLight-Red', box=(0.25, 0, 0.75, 0.4), attributes=('id 3',), is_crowd=True
    )
    assert told(light, horizon=None, camera='CAM_BACK', narrator=FirstNarrator) == (
        ' Detected by CAM_BACK: trafficLight-Red on the left, trafficLight-Red in the center,'
        ' trafficLight-Red on the right; 1 in all; nearest trafficLight-Red: id 3, distant.'
    )
    boxes = (0.6, 0.5, 1, 1), (0.85, 0.6, 1, 1)
    clip = [Observation(Frame(PIXELS), [Finding('car', box=box, track=7)]) for box in boxes]
    assert last_of(clip, FirstNarrator).endswith('#7, very near, receding, moving right.')
