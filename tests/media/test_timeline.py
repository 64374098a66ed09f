"""Videos whose headers, clocks or bytes are wrong. Each frame shows its own number."""

import io
import random
import zipfile
from fractions import Fraction

import av
import pytest

from hopmm import UserError
from hopmm.labelling.plan import Windows
from hopmm.media import Footage, VideoSampling
from hopmm.media.video import open_video, read_clips, read_uploaded_video, read_video
from tests.layouts import number_of, numbered, write_video
from tests.media.faults import lose_frames

EVERY_FRAME = VideoSampling(fps=20, max_frames=1000)


def encode(kind, numbers, ticks, codec='libx264', scale=1, **options):
    """The bytes of a video whose frames start at `ticks`, in tenths of a second."""
    with av.open(file := io.BytesIO(), 'w', format=kind) as container:
        size = dict(width=64, height=32 * scale, pix_fmt='yuv420p')
        options = {name: str(value) for name, value in options.items()}
        stream = container.add_stream(codec, rate=10, options=options, **size)
        for number, tick in zip(numbers, ticks, strict=True):
            frame = av.VideoFrame.from_ndarray(numbered(number), format='rgb24')
            frame.pts, frame.time_base = tick, Fraction(1, 10)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file.getvalue()


def play(path):
    """The timeline, the damage, and each frame's time by its number, from one pass."""
    with open_video(Footage(video=str(path))) as player:
        bounds = Windows(4, 4).within(0, player.timeline.length)
        clips = read_clips(player, [Footage((), str(path), *each) for each in bounds], EVERY_FRAME)
        times = {number_of(frame.pixels): frame.time for clip in clips for frame in clip.frames}
        return player.timeline, player.damage, times


def number_at(path, time):
    (frame,) = read_video(Footage.of([str(path)], time, time + 0.01), VideoSampling(1))
    return number_of(frame.pixels)


@pytest.mark.parametrize('seed', range(24))
def test_every_frame_of_joined_parts_is_found_at_its_time(tmp_path, seed):
    rng, content, expected = random.Random(seed), b'', []
    kind = rng.choice(['mpegts', 'mpegts', 'matroska', 'mp4'])
    clock = rng.choice([0, 1000]) if kind != 'mp4' else 0
    for _ in range(rng.randint(1, dict(mpegts=4, matroska=2, mp4=1)[kind])):
        ticks = [clock]
        for _ in range(rng.randint(20, 50)):
            ticks.append(ticks[-1] + rng.choice([1, 1, 1, 2, 5]))
        ticks += range(ticks[-1] + 1, ticks[-1] + 7)  # so that the last frame lasts one tick
        numbers = range(len(expected), len(expected) + len(ticks))
        start = expected[-1] + 1 if expected else 0
        expected += [start + tick - clock for tick in ticks]
        options = dict(g=rng.choice([1, 7, 999]), bf=rng.choice([0, 3]), scale=rng.choice([1, 2]))
        if kind == 'matroska':  # a later part's parameters are not read
            options = dict(g=7, bf=seed % 4)
        content += encode(kind, numbers, ticks, **options)
        jumps = [ticks[-1] + 200, ticks[-1] + 30_000] if kind == 'mpegts' else []
        clock = rng.choice([0, clock, *jumps])
    (path := tmp_path / 'a.ts').write_bytes(content)

    timeline, damage, times = play(path)
    assert not damage and not timeline.fault
    assert timeline.length == pytest.approx((expected[-1] + 1) / 10)
    assert list(times) == list(range(len(expected)))
    assert list(times.values()) == pytest.approx([tick / 10 for tick in expected])
    for number in rng.sample(range(len(expected)), 3):
        assert number_at(path, expected[number] / 10 + 0.03) == number


def test_joined_parts_are_read_in_a_zip_and_as_an_upload(tmp_path):
    content = b''.join(encode('mpegts', range(n, n + 25), range(25)) for n in (0, 25))
    with zipfile.ZipFile(tmp_path / 'a.zip', 'w') as archive:
        archive.writestr('a.ts', content)
    assert number_at(tmp_path / 'a.zip/a.ts', 4.02) == 40
    frames = read_uploaded_video(content, VideoSampling(2), max_pixels=10**6)
    assert [number_of(frame.pixels) for frame in frames] == [12, 37]


@pytest.mark.parametrize('step', [30, 300])
def test_a_time_lapse_with_one_key_frame_keeps_its_times(tmp_path, step):
    (path := tmp_path / 'a.ts').write_bytes(encode('mpegts', range(8), range(0, 8 * step, step)))
    assert [number_at(path, number * step / 10 + 0.02) for number in range(8)] == list(range(8))


@pytest.mark.parametrize('codec', ['mpeg4', 'libx264'])
def test_an_avi_with_b_frames_is_in_order(tmp_path, codec):
    (path := tmp_path / 'a.avi').write_bytes(encode('avi', range(50), range(50), codec, bf=2, g=12))
    times = play(path)[2]
    assert list(times) == list(range(49))
    assert all(number_at(path, times[number] + 0.02) == number for number in range(0, 49, 5))


def test_a_header_that_is_too_short_hides_nothing(tmp_path):
    content = bytearray(encode('mp4', range(100), range(100), bf=0))
    content[(edits := content.index(b'edts')) : edits + 4] = b'free'
    duration = slice(start := content.index(b'mdhd') + 20, start + 4)
    content[duration] = (int.from_bytes(content[duration], 'big') // 3).to_bytes(4, 'big')
    (path := tmp_path / 'a.mp4').write_bytes(content)
    assert list(play(path)[2]) == list(range(100))


@pytest.mark.parametrize('suffix', ['mp4', 'mkv', 'ts'])
def test_damage_is_named_and_the_frames_around_it_are_right(tmp_path, suffix):
    path = lose_frames(write_video(tmp_path / f'a.{suffix}', frames=200), 50, 70)
    _, damage, times = play(path)
    assert 4 < min(damage).start < 5.5 and 6.5 < max(damage).end < 11
    assert {*range(40), *range(110, 200)} <= set(times)
    assert times == pytest.approx({number: number / 10 for number in times})
    with pytest.raises(UserError, match=rf'a\.{suffix}: it is damaged from'):
        number_at(path, 6)


@pytest.mark.parametrize('suffix', ['mp4', 'mkv', 'avi', 'flv'])
def test_a_cut_off_video_is_named_and_read_as_far_as_it_goes(tmp_path, suffix):
    options = dict(movflags='faststart') if suffix == 'mp4' else {}
    path = write_video(tmp_path / f'a.{suffix}', frames=200, **options)
    with av.open(str(path)) as container:
        place = [packet.pos for packet in container.demux(video=0)][120]
    path.write_bytes(path.read_bytes()[: place + 3])
    timeline, _, times = play(path)
    assert 'cut off' in timeline.fault and timeline.length == pytest.approx(12, abs=0.4)
    assert set(range(115)) <= set(times)


def test_a_cut_off_mp4_whose_media_box_states_no_size_is_read_too(tmp_path):
    path = write_video(tmp_path / 'a.mp4', frames=200, movflags='faststart')
    head, _, media = path.read_bytes().partition(b'mdat')
    path.write_bytes(head[:-4] + bytes(4) + b'mdat' + media[: len(media) // 2])
    timeline, _, times = play(path)
    assert 'cut off' in timeline.fault and set(range(50)) <= set(times)


def test_what_cannot_be_played_to_its_end_is_refused(tmp_path):
    (tmp_path / 'two.mp4').write_bytes(2 * encode('mp4', range(20), range(20)))
    (tmp_path / 'raw.h264').write_bytes(encode('h264', range(20), range(20)))
    (tmp_path / 'three.mkv').write_bytes(3 * encode('matroska', range(20), range(20)))
    messages = {'two.mp4': 'appended at 2 s', 'three.mkv': 'appended', 'raw.h264': '-r FPS'}
    for name, message in messages.items():
        with pytest.raises(UserError, match=f'{name}: .*{message}'):
            read_video(Footage(video=str(tmp_path / name)), VideoSampling())


def test_damage_does_not_shift_an_avis_later_frames(tmp_path):
    content = bytearray(encode('avi', range(100), range(100), 'mpeg4', g=10))
    with av.open(io.BytesIO(content)) as container:
        places = [packet.pos for packet in container.demux()]
    start, end = places[40] - 8, places[45] - 8  # with the chunks' headers
    content[start:end] = bytes(end - start)
    (path := tmp_path / 'a.avi').write_bytes(content)
    _, damage, times = play(path)
    assert damage and set(range(60, 100)) <= set(times)
    assert times == pytest.approx({number: number / 10 for number in times})


def test_whole_units_that_an_mpeg_ts_has_lost_are_damage_and_its_padding_is_not(tmp_path):
    content = encode('mpegts', range(100), range(100), bf=0, g=50, sc_threshold=0)
    with av.open(io.BytesIO(content)) as container:
        places = [packet.pos for packet in container.demux()]
    (path := tmp_path / 'a.ts').write_bytes(
        content[: places[20]] + content[places[41] :] + bytes(10**5)
    )
    timeline, damage, _ = play(path)
    assert not timeline.fault and min(damage).start == pytest.approx(2)


def test_an_mp4_that_its_edit_list_trims_ends_there(tmp_path):
    content = bytearray(encode('mp4', range(100), range(100), g=10))
    content[(start := content.index(b'elst') + 12) : start + 4] = (4450).to_bytes(4, 'big')
    (path := tmp_path / 'a.mp4').write_bytes(content)
    timeline, damage, times = play(path)
    assert not (damage or timeline.fault) and list(times) == list(range(45))


@pytest.mark.parametrize('kind', ['matroska', 'mp4'])
def test_sparse_frames_are_all_found(tmp_path, kind):
    ticks = range(0, 400, 50) if kind == 'matroska' else [*range(40), *range(40, 400, 40)]
    (path := tmp_path / 'a.mov').write_bytes(encode(kind, range(len(ticks)), ticks))
    assert list(play(path)[2].values()) == pytest.approx([tick / 10 for tick in ticks])


def test_a_jump_among_few_frames_is_a_pause(tmp_path):
    ticks = [*range(5), *range(30_000, 30_004)]
    (path := tmp_path / 'a.mp4').write_bytes(encode('mp4', range(9), ticks, bf=0))
    with open_video(Footage(video=str(path))) as player:
        (clip,) = read_clips(player, [Footage((), str(path), 100, 104)], VideoSampling())
    assert clip.pause == pytest.approx((0.4, 3000))
