import sys

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hopmm import UserError
from hopmm.media import Footage, VideoSampling
from hopmm.media.loading import outline_footage, read_clip
from tests.layouts import number_of, numbered, write_video
from tests.pretrained import real_data

CODECS = {'mp4': 'libx264', 'mkv': 'libx264', 'ts': 'libx264', 'webm': 'libvpx'}


@pytest.fixture(scope='module', params=['mp4', 'mkv', 'ts', 'webm', 'gif'])
def video(request, tmp_path_factory):
    path = tmp_path_factory.mktemp('video') / f'a b.{request.param}'
    return str(write_video(path, codec=CODECS.get(request.param)))


def numbers(clip, **sampling):
    return [number_of(frame.pixels) for frame in read_clip(clip, VideoSampling(**sampling))]


@given(start=st.integers(0, 60), step=st.integers(0, 16), count=st.integers(1, 3))
def test_seeking_finds_the_middle_frame_of_each_part(video, start, step, count):
    part = min(2 * step + 1, (100 - start) // count - 1 | 1)  # odd, so its middle is inside a frame
    clip = Footage.of([video], start / 10, (start + count * part) / 10)
    frames = read_clip(clip, VideoSampling(count))
    expected = [start + index * part + part // 2 for index in range(count)]
    assert [number_of(frame.pixels) for frame in frames] == expected
    assert [frame.time for frame in frames] == pytest.approx([number / 10 for number in expected])


def test_a_rate_is_held_to_its_maximum_and_a_clip_to_its_video(video):
    assert numbers(video, fps=0.4) == [12, 37, 62, 87]
    assert numbers(video, fps=30, max_frames=4) == [12, 37, 62, 87]
    assert len(outline_footage(Footage.of([video]), VideoSampling(fps=0.4))) == 4
    assert numbers(Footage.of([video], 9, 500), num_frames=2) == [92, 97]
    assert numbers(Footage.of([video], 1, 1.2), num_frames=8) == [10, 11]
    with pytest.raises(UserError, match=r'a b\..*starts at 11 s, and the video ends at 10 s'):
        numbers(Footage.of([video], 11))


def test_an_uneven_frame_rate(tmp_path):
    path = write_video(tmp_path / 'a.mkv', ticks=[0, 1, 2, 50, 51, 99])
    assert numbers(path, num_frames=4) == [2, 4]


@pytest.mark.parametrize('degrees', [90, 180, -90])
def test_rotation_is_honoured(tmp_path, degrees):
    path = write_video(tmp_path / 'a.mp4', frames=3, rotation=degrees)
    (frame,) = read_clip(path, VideoSampling(1))
    assert np.array_equal(frame.pixels > 127, np.rot90(numbered(1), degrees // 90) > 127)


def test_a_broken_video_is_named(tmp_path):
    whole = write_video(tmp_path / 'whole.mp4', movflags='faststart').read_bytes()
    (tmp_path / 'cut.mp4').write_bytes(whole[: len(whole) * 2 // 3])
    (tmp_path / 'text.mp4').write_text('not a video')
    (tmp_path / 'empty.mp4').touch()
    (tmp_path / 'cut.mkv').write_bytes(write_video(tmp_path / 'a.mkv').read_bytes()[:-1500])
    for name in ('cut.mp4', 'cut.mkv', 'text.mp4', 'empty.mp4', 'gone.mp4'):
        with pytest.raises(UserError, match=f'cannot read the video .*{name}'):
            numbers(tmp_path / name)


def test_without_pyav_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, 'av', None)
    with pytest.raises(UserError, match=r'pip install "\.\[video\]"'):
        numbers('a.mp4')


@pytest.mark.parametrize(
    'cfg', [dict(num_frames=0), dict(num_frames=2, fps=1), dict(fps=-1), dict(max_frames=9999), 5]
)
def test_bad_sampling_is_refused(cfg):
    with pytest.raises(UserError, match=r'model\.video'):
        VideoSampling.from_config(cfg)


def test_a_real_clip_equals_decoding_all_of_it():
    path = real_data('videos') / 'solidWhiteRight.mp4'
    with av.open(str(path)) as container:
        every = list(container.decode(video=0))
    assert len(every) == 221
    for frame, index in zip(read_clip(path, VideoSampling(3)), (36, 110, 184), strict=True):
        assert np.array_equal(frame.pixels, every[index].to_ndarray(format='rgb24'))
        assert frame.time == pytest.approx(index / 25)
