"""Whether a column's files and times belong to its table's frames. No frame is decoded."""

import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

from hopmm.errors import UserError
from hopmm.media.footage import Footage
from hopmm.media.video import open_video
from hopmm.readers.findings.cells import file_cells_in, files_for
from hopmm.readers.findings.listed import NEAREST_SECONDS, as_entries, times_in
from hopmm.readers.findings.reading import is_document, may_be_shared, open_document, require_files

NO_MATCH = (
    'matches no frame; name its files as the images are (0.txt for 0.jpg), give a COCO file their '
    '"file_name", and give "time" in seconds'
)


class MismatchError(UserError):
    """Findings that can be read, and would describe a frame that they are not of."""


class Coverage:
    """Matches the cells of one column to their frames.

    Args:
        lengths: The videos' lengths in seconds, if known. By default each video is opened.
    """

    def __init__(self, lengths: Mapping[str | None, float] | None = None) -> None:
        self._lengths = lengths
        self._owners: dict[str, str] = {}  # the image that has claimed each file or entry
        self._verdicts: set[bool | None] = set()

    @property
    def has_match(self) -> bool:
        return True in self._verdicts

    @property
    def matches_nothing(self) -> bool:
        """Whether some cell has missed its frames, and none has met them."""
        return False in self._verdicts and not self.has_match

    def covers(self, cell: Any, footage: Footage) -> bool | None:
        """Whether a cell meets any of its row's frames. None says that it proves nothing."""
        self._verdicts.add(verdict := self._judge(cell, footage))
        return verdict

    def _judge(self, cell: Any, footage: Footage) -> bool | None:
        require_files(cell)
        paths = [path for each in file_cells_in(cell) for path in each.paths]
        if not paths:
            return self._is_in_time(as_entries(cell), footage)
        if len(paths) > 1:
            return True
        (path,) = paths
        if os.path.isdir(path):
            places = files_for(path, footage.images)
        elif path.lower().endswith('.txt') and not may_be_shared(path, footage.images):
            return True  # without opening each image's file
        elif not is_document(path):
            return True
        elif isinstance(document := open_document(path), list):
            return self._is_in_time(document, footage)
        else:
            pictures = map(document.picture_at, footage.images)
            places = [f'{each.name} of {path}' if each else None for each in pictures]
        for place, image in zip(places, footage.images, strict=True):
            if place:
                self._claim(place, image)
        return bool(footage.video) or any(places)  # reading a video's cell says why it cannot serve

    def _is_in_time(self, entries: Sequence, footage: Footage) -> bool | None:
        if not any(entries) or (times := times_in(entries)) == {0}:  # 0 is 0 in any unit
            return None
        if not (later := times - {0}) or not (footage.video or footage.times):
            return True
        spans = [(time, time) for time in footage.times]
        if footage.video:
            if max(later) > 2 * (length := self._length_of(footage)) + 1:
                raise MismatchError(
                    f'a finding has the "time" {max(later):g}, and the video ends at {length:g} s; '
                    'give seconds from its start'
                )
            spans = [(footage.start or 0, footage.end or math.inf)]
        reach = NEAREST_SECONDS
        return any(start - reach <= time <= end + reach for start, end in spans for time in later)

    def _length_of(self, footage: Footage) -> float:
        if self._lengths is not None:
            return self._lengths.get(footage.video, math.inf)
        try:
            with open_video(footage) as player:
                return player.timeline.length
        except UserError:  # no fault of the findings
            return math.inf

    def _claim(self, place: str, image: str) -> None:
        if (other := self._owners.setdefault(place, own := os.path.realpath(image))) != own:
            raise MismatchError(
                f"{place} would be of both {image} and {other}; put the images' folders in its path"
            )
