"""What an MP4 file's boxes tell, and FFmpeg does not: it reads some broken files as short ones."""

import os
from typing import IO, NamedTuple


class Boxes(NamedTuple):
    is_indexed: bool
    """Whether the file is an MP4 with one index of all its frames, and no fragments."""
    is_cut_off: bool
    is_joined: bool
    """Whether a second MP4 follows, of which FFmpeg reads nothing."""


def read_boxes(file: IO[bytes]) -> Boxes:
    size, position, kinds = file.seek(0, os.SEEK_END), 0, [b'']
    while position + 8 <= size:
        file.seek(position)
        header = file.read(16)
        length, kind = int.from_bytes(header[:4], 'big'), header[4:8]
        if length == 1:  # the true length follows, in 64 bits
            length = int.from_bytes(header[8:], 'big')
        if not length and kind == b'mdat':  # it runs to the file's end, wherever that is
            return Boxes(False, False, False)
        if length < 8 or not kind.isalnum():  # it is no box
            break
        kinds.append(kind)
        position += length
    is_fragmented = b'moof' in kinds
    is_indexed = b'moov' in kinds and not is_fragmented
    # Cameras append their own data to an indexed file, but no fragment is found past such bytes.
    ends_wrongly = position != size if is_fragmented else position > size
    is_cut_off = ends_wrongly and kinds[-1] in (b'moof', b'mdat')
    return Boxes(is_indexed, is_cut_off, kinds.count(b'moov') > 1)
