import os
from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import Any

import numpy as np

from hopmm.media.decoding import check_clip_size
from hopmm.media.footage import Footage, check_frame_count
from hopmm.media.frame import Frame
from hopmm.media.images import count_pixels, read_frame
from hopmm.media.sampling import VideoSampling
from hopmm.media.video import count_frames, read_video


def read_footage(footage: Footage, sampling: VideoSampling) -> list[Frame]:
    if footage.video is not None:
        return read_video(footage, sampling)
    frames = _read_frames(footage.images)
    return [
        replace(frame, time=time, camera=camera)
        for frame, time, camera in zip_longest(frames, footage.times, footage.cameras)
    ]


def outline_footage(footage: Footage, sampling: VideoSampling) -> list[Frame]:
    """Blanks in place of the frames, to measure a sample without decoding it."""
    count = len(footage.images) if footage.video is None else count_frames(footage, sampling)
    return [Frame.blank()] * count


def read_clip(clip: Any, sampling: VideoSampling) -> list[Frame]:
    """From `Footage`, a video's path, one frame or a list of them, or None. See `read_frame`."""
    if isinstance(clip, Footage):
        return read_footage(clip, sampling)
    is_list = isinstance(clip, list | tuple) or (isinstance(clip, np.ndarray) and clip.ndim == 4)
    sources = clip if is_list else [] if clip is None else [clip]
    check_frame_count(len(sources))
    if all(isinstance(source, str | os.PathLike) for source in sources):
        return read_footage(Footage.of([os.fspath(path) for path in sources]), sampling)
    return _read_frames(sources)


def _read_frames(sources: Sequence[Any]) -> list[Frame]:
    """Reads all the headers first, so that a clip past the limit is never decoded."""
    first = next((source for source in sources if isinstance(source, str | os.PathLike)), None)
    name = 'the clip' if first is None else f'the clip with {first}'
    check_clip_size(len(sources), sum(map(count_pixels, sources)), name)
    return [read_frame(source) for source in sources]
