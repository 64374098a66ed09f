import sys
from fractions import Fraction

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from hopmm import UserError
from hopmm.errors import HopmmWarning
from hopmm.media import Footage, VideoSampling, checks
from hopmm.media.checks import collect_notes
from hopmm.media.decoding import outline_footage, read_clip
from hopmm.media.video import open_video, read_clips
from tests.layouts import number_of, write_video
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


@given(st.lists(st.tuples(st.integers(0, 95), st.integers(1, 60)), min_size=1, max_size=6))
def test_one_pass_gives_each_stretch_the_frames_that_seeking_does(video, spans):
    clips = [Footage.of([video], start / 10, min(start + n, 105) / 10) for start, n in spans]
    with open_video(clips[0]) as player:
        stretches = [each.frames for each in read_clips(player, clips, VideoSampling(3))]
    for clip, frames in zip(clips, stretches, strict=True):
        assert [number_of(frame.pixels) for frame in frames] == numbers(clip, num_frames=3)
    frames = {frame for frames in stretches for frame in frames}
    assert len(frames) == len({frame.time for frame in frames})


def test_an_uneven_frame_rate(tmp_path):
    path = write_video(tmp_path / 'a.mkv', ticks=[0, 1, 2, 50, 51, 99])
    assert numbers(path, num_frames=4) == [2, 4]


CORNER = np.zeros((32, 64, 3), np.uint8)
CORNER[:16, 8:32] = 255  # no turn or flip leaves it as it is


def write_tracks(path, *setups, codec='libx264', pixels=CORNER, pix_fmt='yuv420p'):
    """A track of one frame for each function, which is given its stream."""
    with av.open(str(path), 'w') as container:
        options = dict(rate=10, width=64, height=32, pix_fmt=pix_fmt)
        streams = [container.add_stream(codec, **options) for _ in setups]
        for stream, setup in zip(streams, setups, strict=True):
            setup(stream)
        for stream in streams:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format='rgb24')))
            container.mux(stream.encode())
    return path


def notes_on(clip):
    with collect_notes() as notes:
        read_clip(clip, VideoSampling())
    return '; '.join(map(': '.join, notes))


@pytest.mark.parametrize('hflip', [False, True])
@pytest.mark.parametrize('degrees', [0, 90, 180, -90, 30])
def test_the_display_matrix_is_honoured(tmp_path, degrees, hflip):
    path = write_tracks(tmp_path / 'a.mp4', lambda s: s.set_display_rotation(degrees, hflip))
    (frame,) = read_clip(path, VideoSampling(1))
    turned = np.asarray(Image.fromarray(CORNER).rotate(degrees, expand=degrees % 90 == 0))
    expected = np.fliplr(turned) if hflip else turned
    assert np.mean((frame.pixels > 127) != (expected > 127)) <= (0.01 if degrees % 90 else 0)


def test_a_second_track_oblong_pixels_and_unused_bits_are_noted(tmp_path):
    def widen(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(4, 3)

    assert not notes_on(write_tracks(tmp_path / 'one.mp4', id))
    two = write_tracks(tmp_path / 'two.mp4', id, id)
    assert notes_on(two).endswith('two.mp4 (track 1 of 2)')
    with pytest.warns(HopmmWarning, match='a second video track'):
        read_clip(two, VideoSampling())
    assert notes_on(write_tracks(tmp_path / 'wide.mp4', widen)).endswith('wide.mp4 (4/3)')
    deep = dict(codec='ffv1', pix_fmt='gray16le')
    assert not notes_on(write_tracks(tmp_path / 'full.mkv', id, **deep))
    assert '12 bits' in notes_on(write_tracks(tmp_path / 'a.mkv', id, pixels=CORNER // 20, **deep))


def test_an_end_past_the_video_is_noted_with_the_length(video):
    assert not notes_on(Footage.of([video], 2, 10.5))
    assert notes_on(Footage.of([video], 2, 15)).endswith(f'{video} (10 s long)')


def test_a_cut_off_fragmented_mp4_is_noted_or_refused(tmp_path):
    path = write_video(tmp_path / 'a.mp4', movflags='frag_keyframe+empty_moov')
    assert not notes_on(path)
    whole = path.read_bytes()
    path.write_bytes(whole[: whole.index(b'moof', len(whole) // 2) - 6])
    assert notes_on(Footage.of([str(path)], 0, 2)).startswith('videos that are cut off')
    with pytest.raises(UserError, match='it is cut off'):
        numbers(path, num_frames=32)


def test_a_clip_past_the_limit_is_refused(video, monkeypatch):
    monkeypatch.setattr(checks, 'MAX_CLIP_PIXELS', 4 * 64 * 32)
    assert len(numbers(video, num_frames=4)) == 4
    with pytest.raises(
        UserError, match=r'a b\..*10,240 pixels in 5 frames, and the limit is 8,192'
    ):
        numbers(video)


def test_a_broken_video_is_named(tmp_path):
    whole = write_video(tmp_path / 'whole.mp4', movflags='faststart').read_bytes()
    (tmp_path / 'cut.mp4').write_bytes(whole[: len(whole) * 2 // 3])
    (tmp_path / 'text.mp4').write_text('not a video')
    (tmp_path / 'empty.mp4').touch()
    (tmp_path / 'cut.mkv').write_bytes(write_video(tmp_path / 'a.mkv').read_bytes()[:-1500])
    for name in ('cut.mp4', 'cut.mkv', 'text.mp4', 'empty.mp4', 'gone.mp4'):
        with pytest.raises(UserError, match=f'cannot read the video .*{name}'):
            numbers(tmp_path / name)


@pytest.mark.parametrize(
    ('transfer', 'signals'),
    [(16, [0.38, 0.58, 0.75]), (18, [0.38, 0.75, 1.0])],
    ids=['PQ', 'HLG'],
)
def test_hdr_is_tone_mapped(tmp_path, transfer, signals):
    """BT.2408's signals for an 18% grey card, for white, and for 1,000 nits."""

    def tag(stream):
        stream.codec_context.color_trc = transfer

    bars = np.uint8(np.round(255 * np.array([0, *signals]))).repeat(16)
    pixels = np.tile(bars[None, :, None], (32, 1, 3))
    path = write_tracks(tmp_path / 'a.mp4', tag, pixels=pixels, pix_fmt='yuv420p10le')
    (frame,) = read_clip(path, VideoSampling(1))
    assert frame.pixels[16, 8::16, 1] == pytest.approx([0, 118, 255, 255], abs=10)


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
