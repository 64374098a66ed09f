import numpy as np
import pytest
from PIL import Image

from hopmm import UserError
from hopmm.media.images import read_frame
from tests.helpers import frame

GREY = frame(0).pixels[..., 0]


@pytest.mark.parametrize('mode', ['L', 'LA', 'P', 'RGB', 'RGBA', '16-bit'])
def test_every_kind_of_png_gives_the_same_rgb(tmp_path, mode):
    deep = Image.fromarray(GREY.astype(np.uint16) * 257)
    (deep if mode == '16-bit' else Image.fromarray(GREY).convert(mode)).save(tmp_path / 'a.png')
    assert np.array_equal(read_frame(tmp_path / 'a.png').pixels, np.dstack([GREY] * 3))


def test_exif_rotation_is_honoured(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # turn clockwise to view
    Image.fromarray(GREY).save(tmp_path / 'a.png', exif=exif)
    assert np.array_equal(read_frame(tmp_path / 'a.png').pixels[..., 0], np.rot90(GREY, -1))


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
