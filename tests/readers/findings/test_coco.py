import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pycocotools import mask as rle

from hopmm.errors import UserError
from hopmm.readers.findings.coco import CocoIndex, decode_mask
from hopmm.readers.findings.masks import MASK_SIZE
from hopmm.structures import Frame

FRAME = Frame(np.zeros((90, 160, 3), np.uint8))
CAR = dict(image_id=0, category_id=1, bbox=[40, 45, 40, 27])


def index_of(*annotations, names=('a.png', 'b.png'), ids=None):
    images = [dict(id=n, file_name=name) for n, name in zip(ids or range(9), names, strict=False)]
    return CocoIndex(dict(images=images, categories=[dict(id=1, name='car')]), annotations)


def first_in(*annotations):
    return index_of(*annotations).findings_of(['a.png'], [FRAME])[0][0]


def test_masks_tracks_crowds_and_attributes_are_kept():
    assert first_in(CAR | dict(iscrowd=1)).is_crowd
    attributes = dict(track_id=3, rotation=0.0, occluded=False, braking=True, colour='red')
    car = first_in(
        CAR | dict(attributes=attributes, iscrowd=1, segmentation=[[40, 45, 80, 45, 40, 72]])
    )
    assert (car.track, car.attributes, car.is_crowd) == ('3', ('braking', 'colour red'), False)
    assert car.mask.mean() == pytest.approx(0.25 * 0.3 / 2, rel=0.05)


def test_numbers_may_be_text():
    car = first_in(dict(image_id='0', category_id=1.0, bbox=[40, 45, '40.0', '27'], score='0.5'))
    assert (car.box, car.score) == ((0.25, 0.5, 0.5, 0.8), 0.5)


@given(st.integers(0, 2**32 - 1))
def test_a_compressed_mask_is_what_pycocotools_encoded(seed):
    mask = (np.random.default_rng(seed).random((9, 16)) > 0.6).repeat(20, 0).repeat(20, 1)
    encoded = rle.encode(np.asfortranarray(mask))
    encoded['counts'] = encoded['counts'].decode()
    assert (decode_mask(encoded, *MASK_SIZE[::-1]) == mask).all()


@pytest.mark.parametrize(
    ('changes', 'cause'),
    [
        (dict(bbox=[0.75, 0.5, 0.1, 0.3]), 'must be in pixels'),
        (dict(score=None), '"score" must be a number'),
        (dict(segmentation=[[40, 45, float('nan'), 45, 40, 72]]), 'must be a number'),
        (dict(segmentation=[[40, 45, 1e8, 45, 40, 72]]), 'is no polygon'),
        (dict(segmentation=dict(size=[90, 160], counts=[5, 5])), 'do not fill'),
        (dict(segmentation=dict(size=[90, 160], counts='55')), 'do not fill'),
        (dict(segmentation=dict(size=[160, 90], counts=[5, 14395])), r'\[height, width\]'),
        (dict(file_name='c.png'), "file_name 'c.png'"),
    ],
)
def test_a_bad_annotation_is_refused(changes, cause):
    with pytest.raises(UserError, match=cause):
        first_in(CAR | changes)


def test_an_id_names_one_image_and_a_results_file_name_overrules_it():
    with pytest.raises(UserError, match='2 images share the id 7'):
        index_of(ids=[7, 7])
    found = index_of(CAR | dict(file_name='b.png')).findings_of(['a.png', 'b.png'], [FRAME] * 2)
    assert list(map(len, found)) == [0, 1]


@pytest.mark.parametrize(
    ('path', 'number'),
    [
        ('/here/clips/1/front/0.jpg', 0),
        ('/here/clips/2/front/0.jpg', 1),
        ('/here/clips/3/front/0.jpg', None),
        ('/here/rear/0.jpg', 2),
        ('/here/left/0.jpg', None),
        ('/here/1.jpg', 3),
    ],
)
def test_an_image_is_found_by_the_end_of_its_path(path, number):
    names = ['clips/1/front/0.jpg', r'clips\2\front\0.jpg', '/there/rear/0.jpg', '1.jpg']
    picture = index_of(names=names).picture_at(path)
    assert (picture and names.index(picture.name)) == number
