"""The clock of a clip, and the text and the positions that a base's processor gives a video."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_TICKS = 1000  # a second; transformers takes times as frame numbers and a frame rate


def clip_times(times: Sequence[float], frames: int) -> list[float]:
    """Counts times from the start of their clip, which is half a step before its first frame.

    A base has learnt on videos that start at 0, so a window of a long drive reads as if it were
    cut out. A clip that starts at 0, give or take a frame's rounding, keeps its times. There
    are none unless each of the clip's `frames` has one, and they differ.
    """
    if len(times) != frames or len(set(times)) < 2:
        return []
    first, step = min(times), _step(times)
    start = 0 if 0 <= first < 0.6 * step else first - step / 2
    return [time - start for time in times]


def as_video_arguments(times: Sequence[float]) -> dict[str, Any]:
    """Returns the processor's arguments for a video that is sampled at these `clip_times`."""
    seconds = len(times) * _step(times)
    metadata = dict(
        fps=_TICKS,
        duration=seconds,
        total_num_frames=max(round(seconds * _TICKS), 1),
        frames_indices=[round(time * _TICKS) for time in times],
    )
    return {'do_sample_frames': False, 'video_metadata': [metadata]}


def describe_video(
    processor: Any, times: Sequence[float], rows: int, grid: Tensor | None
) -> tuple[list[str], list[int], dict[str, Tensor]]:
    """Has the processor write a video's part of the prompt, without any pixels.

    Args:
        processor: The base's processor.
        times: The time of each frame.
        rows: The sets of patches that the frames become.
        grid: The `image_grid_thw` of one such set, if the base has any.

    Returns:
        The text before each row's tokens, and after the last's.
        The number of each row's tokens.
        The arguments of the base's `get_rope_index`.
    """
    from transformers.video_utils import VideoMetadata

    metadata = VideoMetadata(**as_video_arguments(times)['video_metadata'][0])
    inputs = {}
    if grid is not None:
        seconds = processor.video_processor.temporal_patch_size / metadata.sampled_fps
        inputs['video_grid_thw'] = grid * torch.tensor([rows, 1, 1])
        inputs['second_per_grid_ts'] = torch.tensor([seconds])
    pixels = torch.empty(1, len(times), 0)  # processors count the frames, under either name
    outline = {'video_metadata': [metadata], 'pixel_values': pixels, 'pixel_values_videos': pixels}
    placeholder = '|'.join(map(re.escape, (processor.image_token, processor.video_token)))
    *texts, after = re.split(placeholder, processor.replace_video_token(inputs | outline, 0))
    each, extra = divmod(len(texts), rows)  # LLaVA-OneVision ends a video with one more token
    return [*texts[: each * rows : each], after], [*[each] * (rows - 1), each + extra], inputs


def _step(times: Sequence[float]) -> float:
    """The mean time between distinct moments, or 1 if there is only one."""
    gaps = len(set(times)) - 1
    return (max(times) - min(times)) / gaps if gaps else 1.0
