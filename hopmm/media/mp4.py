import os
from typing import IO


def is_cut_off_mp4(file: IO[bytes]) -> bool:
    """Whether an MP4 file ends in the middle of a media box.

    FFmpeg would read a truncated fragmented MP4 as a shorter video, without an error.
    """
    size, position, kind = file.seek(0, os.SEEK_END), 0, b''
    while position + 8 <= size:
        file.seek(position)
        header = file.read(16)
        length, kind = int.from_bytes(header[:4], 'big'), header[4:8]
        if length == 1:  # the true length follows, in 64 bits
            length = int.from_bytes(header[8:], 'big')
        if length < 8 or not kind.isalnum():  # it runs to the file's end, or is no box
            break
        position += length
    file.seek(0)
    return position > size and kind in (b'moof', b'mdat')
