import struct
import zipfile
import zlib

import numpy as np
import pytest
from PIL import Image, ImageFile, ImageOps

from hopmm import UserError
from hopmm.errors import HopmmWarning
from hopmm.media import VideoSampling, archives
from hopmm.media.decoding import read_clip
from hopmm.media.images import read_frame
from tests.helpers import frame

GREY = frame(0).pixels[..., 0]


@pytest.mark.parametrize('mode', ['L', 'LA', 'P', 'RGB', 'RGBA', '16-bit'])
def test_every_kind_of_png_gives_the_same_rgb(tmp_path, mode):
    deep = Image.fromarray(GREY.astype(np.uint16) * 257)
    (deep if mode == '16-bit' else Image.fromarray(GREY).convert(mode)).save(tmp_path / 'a.png')
    assert np.array_equal(read_frame(tmp_path / 'a.png').pixels, np.dstack([GREY] * 3))


@pytest.mark.parametrize('suffix', ['png', 'jpg', 'tiff'])
@pytest.mark.parametrize('orientation', range(10))
def test_exif_orientation_is_honoured(tmp_path, orientation, suffix):
    exif, path = Image.Exif(), tmp_path / f'a.{suffix}'
    exif[0x0112] = orientation
    Image.fromarray(frame(0).pixels).save(path, exif=exif)
    with Image.open(path) as image:
        assert np.array_equal(read_frame(path).pixels, ImageOps.exif_transpose(image))


def test_a_malformed_tag_beside_the_orientation_does_no_harm(tmp_path):
    turn_clockwise = struct.pack('<HHII', 0x0112, 3, 1, 6)
    resolution_as_text = struct.pack('<HHI4s', 0x011A, 2, 3, b'72')
    exif = b'Exif\0\0II*\0\x08\0\0\0\x02\0' + turn_clockwise + resolution_as_text + bytes(4)
    Image.fromarray(GREY).save(tmp_path / 'a.png', exif=exif)
    assert np.array_equal(read_frame(tmp_path / 'a.png').pixels[..., 0], np.rot90(GREY, -1))


def test_unreadable_exif_is_noted(tmp_path):
    Image.fromarray(GREY).save(tmp_path / 'a.png', exif=b'Exif\0\0no TIFF header')
    with pytest.warns(HopmmWarning, match='EXIF data is damaged'):
        assert np.array_equal(read_frame(tmp_path / 'a.png').pixels[..., 0], GREY)


@pytest.mark.parametrize('error', [TypeError, struct.error, MemoryError])
def test_any_exception_of_a_decoder_names_the_file(tmp_path, monkeypatch, error):
    def fail(_):
        raise error

    Image.fromarray(GREY).save(tmp_path / 'a.png')
    monkeypatch.setattr(ImageFile.ImageFile, 'load', fail)
    with Image.open(tmp_path / 'a.png') as opened:
        for source in (tmp_path / 'a.png', opened):
            with pytest.raises(UserError, match=r'cannot read the image .*a\.png'):
                read_frame(source)


def write_16_bit_png(path, size, rows, colour_type):
    """Pillow cannot write 16-bit colour."""
    header = struct.pack('>IIBBBBB', *size, 16, colour_type, 0, 0, 0)
    data = zlib.compress(b''.join(b'\0' + row.astype('>u2').tobytes() for row in rows))
    chunks = (
        struct.pack('>I', len(chunk) - 4) + chunk + struct.pack('>I', zlib.crc32(chunk))
        for chunk in (b'IHDR' + header, b'IDAT' + data, b'IEND')
    )
    path.write_bytes(b'\x89PNG\r\n\x1a\n' + b''.join(chunks))
    return path


@pytest.mark.filterwarnings('ignore::hopmm.errors.HopmmWarning')
@pytest.mark.parametrize('depth', [8, 10, 12, 14, 16])
@pytest.mark.parametrize(('channels', 'colour_type'), [([0], 0), ([0, 1, 2], 2)])
def test_a_sensors_depth_inside_16_bits_fills_the_range(tmp_path, depth, channels, colour_type):
    pixels = np.arange(256).reshape(8, 32, 1) // [1, 2, 3]
    rows = pixels[..., channels] << (depth - 8)
    path = write_16_bit_png(tmp_path / 'a.png', (32, 8), rows, colour_type)
    with Image.open(path) as image:
        for source in (path, image):
            assert (read_frame(source).pixels == pixels[..., channels]).all()


def test_a_clip_past_the_limit_is_refused_from_its_headers(tmp_path):
    path = write_16_bit_png(tmp_path / 'huge.png', (10_000, 7_900), [], 0)  # it has no pixels
    with pytest.raises(UserError, match=r'huge\.png has 1,580,000,000 pixels in 20 frames'):
        read_clip([path] * 20, VideoSampling())
    with pytest.raises(UserError, match='the limit is 300,000,000'):
        read_clip(np.broadcast_to(np.uint8(0), (20, 7_900, 10_000, 3)), VideoSampling())


@pytest.mark.parametrize('name', ['a.png', 'a.mp4'])
def test_a_zips_member_past_the_limit_is_not_unpacked(tmp_path, monkeypatch, name):
    with zipfile.ZipFile(tmp_path / 'all.zip', 'w', zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(name, bytes(1001))
    monkeypatch.setattr(archives, 'MAX_MEMBER_BYTES', 1000)
    monkeypatch.setattr(zipfile.ZipFile, 'open', None)
    with pytest.raises(UserError, match=f'{name}: it unpacks to 1,001 bytes, and the limit'):
        read_clip(tmp_path / 'all.zip' / name, VideoSampling())


def test_what_is_not_one_whole_picture_is_refused(tmp_path):
    picture = Image.fromarray(frame(0).pixels)
    picture.save(tmp_path / 'whole.jpg')
    (tmp_path / 'cut.jpg').write_bytes((tmp_path / 'whole.jpg').read_bytes()[:-300])
    (tmp_path / 'text.jpg').write_text('not a picture')
    picture.save(tmp_path / 'moving.gif', save_all=True, append_images=[picture.rotate(180)])
    for name in ('cut.jpg', 'text.jpg', 'moving.gif', 'gone.jpg'):
        with pytest.raises(UserError, match=name):
            read_frame(tmp_path / name)
    for array in (np.zeros((8, 8, 3)), np.zeros((3, 8, 8), np.uint8)):
        with pytest.raises(UserError, match='uint8 of shape'):
            read_frame(array)


def test_webp_and_cmyk_jpeg(tmp_path):
    picture = Image.fromarray(frame(0).pixels)
    picture.save(tmp_path / 'a.webp', lossless=True)
    picture.convert('CMYK').save(tmp_path / 'a.jpg', quality=100)
    for name in ('a.webp', 'a.jpg'):
        assert np.allclose(read_frame(tmp_path / name).pixels, frame(0).pixels.astype(int), atol=4)


def test_an_image_past_the_limit_is_refused_from_its_header(tmp_path):
    Image.new('1', (17_000, 8)).save(tmp_path / 'wide.png')
    with pytest.raises(UserError, match=r'wide\.png: 17000 x 8 pixels, and the limit'):
        read_frame(tmp_path / 'wide.png')
