import numpy as np
import pytest

from hopmm.apis.questions import FrameTruth
from hopmm.media.frame import Frame
from hopmm.readers.findings import Finding
from hopmm.registry import QUESTIONS

LEFT, RIGHT = (0.05, 0.5, 0.25, 0.8), (0.7, 0.5, 0.9, 0.8)


def truth(*findings, camera=None):
    return FrameTruth.of(Frame(np.zeros((90, 160, 3), np.uint8), camera=camera), findings)


def car(box=LEFT, **details):
    return Finding('car', box=box, **details)


def answers(kind, *frames, classes=('car',)):
    return [fact.answer for fact in QUESTIONS.get(kind)(frames, classes)]


def test_a_clear_object_settles_each_place_but_the_borderline_ones():
    frame = truth(car((0.15, 0.5, 0.3, 0.7)))
    places = ('anywhere', 'left', 'right', 'left edge', 'center')
    assert [frame.has('car', place) for place in places] == [True, True, False, None, False]
    assert answers('count', frame) == ['1.']


@pytest.mark.parametrize(
    'doubtful',
    [
        car((0.1, 0.5, 0.11, 0.51)),
        car((0, 0.3, 0.02, 0.9)),
        car(attributes=('occluded',)),
        car(attributes=('uncertain',)),
        car(is_crowd=True),
        car(score=0.3),
        car(distance=60),
        Finding('DontCare', box=LEFT),
        Finding('Misc', box=LEFT),
        Finding('Van', box=LEFT),
        Finding('sedan', box=LEFT),
        Finding('vehicle.emergency.police', box=LEFT),
        Finding('other vehicle', box=LEFT),
    ],
)
def test_what_is_in_doubt_gives_neither_a_yes_nor_a_no_nor_a_count(doubtful):
    frame = truth(doubtful, car(RIGHT))
    assert (frame.has('car', 'left'), frame.has('car', 'right')) == (None, True)
    assert answers('count', frame) == []


def test_a_box_behind_a_nearer_one_is_hidden():
    frame = truth(Finding('bus', box=(0, 0.2, 0.4, 0.9), distance=8), car(distance=20))
    assert (frame.has('bus'), frame.has('car')) == (True, None)


def test_a_general_name_covers_its_kinds_and_a_colour_no_other():
    frame = truth(Finding('rider', box=LEFT), Finding('trafficLight-Red', box=RIGHT))
    assert (frame.has('person'), frame.has('pedestrian')) == (None, False)
    assert (frame.has('traffic light'), frame.has('green traffic light')) == (None, False)


def test_a_label_map_denies_nothing_where_it_is_unlabelled():
    road = np.zeros((10, 100), bool)
    road[:, 50:] = True
    frame = truth(Finding('road', mask=road, is_region=True))
    assert (frame.has('car', 'left'), frame.has('car', 'right')) == (None, False)


def test_nearer_needs_a_clear_gap():
    def nearer(metres):
        frame = truth(car(distance=10), Finding('bus', box=RIGHT, distance=metres))
        return answers('nearer', frame, classes=('bus', 'car'))[:1]

    assert list(map(nearer, (4, 12, 30))) == [['The bus.'], [], ['The car.']]


@pytest.mark.parametrize('degrees', [50, 70, 95, 120])
def test_close_and_far_are_true_through_any_usual_lens(degrees):
    def said(metres, **lens):
        height = 1.65 / metres * 80 / np.tan(np.radians(degrees / 2)) / 90  # a pinhole camera's
        frame = Frame(np.zeros((90, 160, 3), np.uint8))
        cars = [car((0.4, 0.5 - height / 2, 0.6, 0.5 + height / 2))]
        return ''.join(answers('distance', FrameTruth.of(frame, cars, **lens))[:1])

    assert {said(metres) for metres in range(4, 18)} <= {'Close.', ''}
    assert {said(metres) for metres in range(13, 90)} == {'Far.', ''}
    assert [said(x, field_of_view=degrees) for x in (11, 15, 19)] == ['Close.', '', 'Far.']


def test_only_an_exclusive_attribute_of_the_one_nearest_object_is_asked():
    parked = car(distance=8, attributes=('parked', 'dirty', 'has roof', 'body colour teal'))
    assert answers('attribute', truth(parked, car(RIGHT, distance=25))) == ['Parked.', 'Teal.']
    assert answers('attribute', truth(parked, car(RIGHT, distance=9))) == []


def test_a_description_needs_every_large_object_to_be_known():
    assert answers('description', truth(car(), car())) == ['Two cars on the left.']
    frame = truth(car(), Finding('autorickshaw', box=RIGHT))
    assert answers('description', frame, classes=('autorickshaw', 'car')) == []


def test_motion_needs_one_track_and_more_than_jitter():
    before = truth(car((0.4, 0.5, 0.5, 0.6), track=1))
    assert answers('motion', before, truth(car((0.5, 0.5, 0.7, 0.7), track=1))) == [
        'Yes.',
        'Right.',
    ]
    assert answers('motion', before, truth(car((0.5, 0.5, 0.7, 0.7), track=2))) == []
    assert answers('motion', before, truth(car((0.41, 0.5, 0.51, 0.605), track=1))) == []


def test_a_clip_keeps_what_holds_in_all_its_frames_and_cameras_are_asked_by_name():
    assert answers('presence', truth(car()), truth(car(RIGHT))) == ['Yes.']
    cameras = truth(camera='front'), truth(car(), camera='rear')
    assert answers('presence', *cameras) == []
    assert answers('camera', *cameras) == ['No.', 'Yes.', 'rear.']


def test_a_rear_cameras_questions_speak_only_of_the_image():
    facts = QUESTIONS.get('place')([truth(car(), camera='CAM_BACK')], ['car'])
    assert not [fact for fact in facts if 'ahead' in fact.wordings or 'our' in fact.wordings]
