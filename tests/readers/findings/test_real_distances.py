"""The words for nearness and motion, against the distances that KITTI and nuScenes measured."""

import pickle
import re

import numpy as np
from scipy.stats import spearmanr

from hopmm.readers.findings import Finding
from hopmm.readers.findings.finding import as_box
from hopmm.readers.findings.wording import Narrator, Observation
from hopmm.structures import Frame
from tests.pretrained import real_data

WORDS = ['very near', 'near', 'mid-range', 'distant']


def scene(label, box, width, height, time=None, track=None):
    frame = Frame(np.broadcast_to(np.uint8(0), (height, width, 3)), time)
    finding = Finding(label, box=as_box(box, width, height), track=track)
    return Observation(frame, Narrator.reword([finding]))


def told(*clip):
    return Narrator(clip, len(clip) - 1).describe(lambda _: True)


def kitti():
    """Each object's scene and depth, by its track and frame."""
    rows = map(
        str.split, (real_data('annotations') / 'kitti/tracking/0001.txt').read_text().splitlines()
    )
    return {
        (row[1], int(row[0])): (
            scene(row[2], list(map(float, row[6:10])), 1242, 375, int(row[0]) / 10, row[1]),
            float(row[15]),
        )
        for row in rows
        if row[2] != 'DontCare'
    }


def nuscenes():
    info = pickle.loads(
        (real_data('annotations') / 'nuscenes/nuscenes_infos_sample.pkl').read_bytes()
    )
    names = {number: name for name, number in info['metainfo']['categories'].items()}
    return [
        (scene(names[each['bbox_label']], each['bbox'], 1600, 900), each['depth'])
        for camera in info['data_list'][0]['cam_instances'].values()
        for each in camera
    ]


def ranked(objects):
    said = [(re.search(f': ({"|".join(WORDS)})', told(own)), depth) for own, depth in objects]
    pairs = np.array([(WORDS.index(word[1]), depth) for word, depth in said if word])
    correlation = spearmanr(*pairs.T)[0]
    errors = abs(np.digitize(pairs[:, 1], [7.5, 15, 30]) - pairs[:, 0])
    print(f'{len(pairs)} of {len(said)}: {correlation:.2f}, {np.mean(errors == 0):.0%} right')
    assert len(pairs) > 0.9 * len(said) and correlation > 0.88 and errors.max() <= 1
    return pairs


def test_the_words_rank_objects_as_their_distances_do_across_cameras():
    gaps = np.sign(ranked(kitti().values())[:, None] - ranked(nuscenes()))
    words, depths = gaps.reshape(-1, 2).T
    in_order = (words == depths)[words != 0].mean()
    print(f'{in_order:.0%} of the pairs are in order')
    assert in_order > 0.9


def test_no_object_that_nears_is_called_receding():
    seen = kitti()
    pairs = [(seen.get((track, frame - 3)), now) for (track, frame), now in seen.items()]
    nearing = [told(then[0], now[0]) for then, now in pairs if then and now[1] < then[1]]
    assert not any('receding' in text for text in nearing)
    assert np.mean(['approaching' in text for text in nearing]) > 0.7
