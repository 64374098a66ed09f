"""COCO's masks. pycocotools checks no input: it crashes on NaN, and reads past a short RLE."""

from typing import Any

import numpy as np

from hopmm.errors import UserError
from hopmm.media.decoding import check_size
from hopmm.readers.findings.masks import shrink_map
from hopmm.readers.findings.values import as_number


def decode_mask(segmentation: Any, width: int, height: int) -> np.ndarray | None:
    """Decodes polygons, or compressed or uncompressed RLE. None says to use the box instead."""
    if segmentation and isinstance(segmentation, list):
        segmentation = _polygons_as_rle(segmentation, width, height)
    if not segmentation:
        return None
    rows, columns = (int(as_number(side, 'size')) for side in segmentation['size'])
    check_size(columns, rows)
    counts = segmentation['counts']
    runs = counts if isinstance(counts, list) else _decompress(counts)
    if min(rows, columns) < 1 or min(runs, default=0) < 0 or sum(runs) != rows * columns:
        raise UserError(f'the "counts" of a mask do not fill its {columns} x {rows} pixels')
    if (columns - rows) * (width - height) < 0:
        raise UserError(f'a mask\'s "size" must be [height, width], not {[rows, columns]}')
    mask = shrink_map(np.repeat(np.arange(len(runs)) % 2 > 0, runs).reshape(columns, rows).T)
    return mask if mask.any() else None  # too small to show


def _polygons_as_rle(polygons: list, width: int, height: int) -> dict | None:
    from pycocotools import mask as rle

    check_size(width, height)
    # pycocotools would take four numbers for a box.
    polygons = [[as_number(x, 'segmentation') for x in own] for own in polygons if len(own) >= 6]
    for polygon in polygons:
        if len(polygon) % 2 or max(map(abs, polygon)) > 4 * max(width, height):
            raise UserError(f'{polygon!r:.60} is no polygon in a frame of {width} x {height}')
    return rle.merge(rle.frPyObjects(polygons, height, width)) if polygons else None


def _decompress(counts: str | bytes) -> list[int]:
    """Each number is signed, in digits of five bits. From the fourth on, it is a difference."""
    runs: list[int] = []
    number = shift = 0
    for code in counts.encode() if isinstance(counts, str) else counts:
        digit = code - ord('0')
        number, shift = number | (digit & 0x1F) << shift, shift + 5
        if not digit & 0x20:  # the last digit, whose top bit is the sign
            number -= bool(digit & 0x10) << shift
            runs.append(number + (runs[-2] if len(runs) > 2 else 0))
            number = shift = 0
    return runs
