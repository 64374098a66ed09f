"""Checks an xlsx file's size and finds its merged cells, which openpyxl's streaming mode cannot."""

import re
from pathlib import Path
from zipfile import ZipFile

from hopmm.errors import UserError
from hopmm.utils.limits import MAX_CELL_BYTES, MAX_WORKBOOK_BYTES

_MERGED = re.compile(rb'mergeCell\s+ref=["\']([A-Z]+\d+:[A-Z]+\d+)')

_LAST_EDGE_OF_TEXT = re.compile(rb'(?s).*<(/?)(?:\w+:)?(?:si|is)>')  # shared or inline


def scan_parts(path: Path) -> dict[str, list[str]]:
    """Refuses a workbook past the limits. Returns each part's merged ranges, such as `B2:B3`."""
    with ZipFile(path) as archive:
        # Pictures and macros are never unpacked.
        parts = [p for p in archive.infolist() if not re.search(r'/media/|\.bin$', p.filename)]
        if (size := sum(part.file_size for part in parts)) > MAX_WORKBOOK_BYTES:
            raise UserError(
                f'{path}: {size // 10**6:,} MB once unpacked, and the limit is '
                f'{MAX_WORKBOOK_BYTES // 10**6:,} MB; save it as CSV or parquet'
            )
        names = [part.filename for part in parts if part.filename.endswith('.xml')]
        return {name: _scan(path, archive, name) for name in names}


def _scan(path: Path, archive: ZipFile, name: str) -> list[str]:
    ranges, unfinished = [], b''
    open_text = 0  # the bytes so far of a cell's text, which may be many runs of rich text
    with archive.open(name) as part:
        while block := part.read(2**16):
            whole, bracket, rest = (unfinished + block).rpartition(b'<')
            unfinished = bracket + rest
            if edge := _LAST_EDGE_OF_TEXT.match(whole):
                open_text = 0 if edge[1] else 1 + len(whole) - edge.end()
            elif open_text:
                open_text += len(whole)
            if open_text + len(unfinished) > MAX_CELL_BYTES:
                raise UserError(
                    f'{path}: a cell in {name} is past the limit of '
                    f'{MAX_CELL_BYTES // 10**6} MB; shorten it'
                )
            ranges += _MERGED.findall(whole)
    return [cells.decode() for cells in ranges]
