"""Decodes any footage into frames, or outlines them without decoding."""

import os
from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import Any

import numpy as np

from hopmm.errors import UserError
from hopmm.media.checks import check_clip_size
from hopmm.media.footage import Footage, VideoSampling, check_frame_count, check_label_counts
from hopmm.media.frame import Frame, UnreadFrame
from hopmm.media.images import count_pixels, read_frame, read_shape
from hopmm.media.video import count_frames, read_video


def read_footage(footage: Footage, sampling: VideoSampling) -> list[Frame]:
    if footage.video is not None:
        return read_video(footage, sampling)
    return with_labels(_read_frames(footage.images), footage.times, footage.cameras)


def read_sizes(footage: Footage, sampling: VideoSampling) -> list[Frame]:
    """Like `read_footage`, but images are not decoded: they are black, and take no memory."""
    if footage.video is not None:
        return read_video(footage, sampling)
    blanks = [np.broadcast_to(np.uint8(0), (*read_shape(path), 3)) for path in footage.images]
    return with_labels(list(map(UnreadFrame, blanks)), footage.times, footage.cameras)


def outline_footage(footage: Footage, sampling: VideoSampling) -> list[Frame]:
    """Returns blank placeholder frames, so that a sample can be measured without decoding."""
    if footage.video is None:
        blanks = [UnreadFrame.blank()] * len(footage.images)
        return with_labels(blanks, footage.times, footage.cameras)
    (camera,) = footage.cameras or (None,)
    return outline_video(count_frames(footage, sampling), footage.start or 0.0, camera)


def outline_video(frames: int, start: float = 0.0, camera: str | None = None) -> list[Frame]:
    blank = UnreadFrame.blank()
    return [replace(blank, time=start + second, camera=camera) for second in range(frames)]


def with_labels(
    frames: Sequence[Frame], times: Sequence[float] = (), cameras: Sequence[str] = ()
) -> list[Frame]:
    """Gives each frame its time and its camera, where there are any."""
    check_label_counts(len(frames), 'frame(s)', times, cameras)
    if not times and not cameras:
        return list(frames)
    return [
        replace(frame, time=time, camera=camera)
        for frame, time, camera in zip_longest(frames, times, cameras)
    ]


def read_clip(
    clip: Any, sampling: VideoSampling, times: Sequence[float] = (), cameras: Sequence[str] = ()
) -> list[Frame]:
    """Reads frames from `Footage`, a video's path, one or more inputs of `read_frame`, or None."""
    if isinstance(clip, Footage):
        if times or cameras:
            raise UserError('`Footage` has its own "times" and "cameras"; give them there')
        return read_footage(clip, sampling)
    is_list = isinstance(clip, list | tuple) or (isinstance(clip, np.ndarray) and clip.ndim == 4)
    pictures = clip if is_list else [] if clip is None else [clip]
    check_frame_count(len(pictures))
    if all(isinstance(picture, str | os.PathLike) for picture in pictures):
        paths = [os.fspath(path) for path in pictures]
        return read_footage(Footage.of(paths, times=times, cameras=cameras), sampling)
    return with_labels(_read_frames(pictures), times, cameras)


def _read_frames(pictures: Sequence[Any]) -> list[Frame]:
    """Reads all the headers first, so that a clip past the limit is never decoded."""
    first = next((picture for picture in pictures if isinstance(picture, str | os.PathLike)), None)
    name = 'the clip' if first is None else f'the clip with {first}'
    check_clip_size(len(pictures), sum(map(count_pixels, pictures)), name)
    return [read_frame(picture) for picture in pictures]
