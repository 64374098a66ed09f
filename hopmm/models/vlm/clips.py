"""How a clip reaches a base: as its video input or as images, within a budget of visual tokens."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import torch

from hopmm.errors import UserError, naming
from hopmm.media import VideoSampling
from hopmm.media.decoding import outline_video
from hopmm.media.frame import Frame
from hopmm.models.vlm.frames import (
    Fit,
    FittedFrame,
    FrameLayout,
    FrameProcessor,
    digest_of_settings,
)
from hopmm.models.vlm.video import as_video_arguments, clip_times, describe_video
from hopmm.readers.frame_labels import frame_labels_in
from hopmm.readers.lingoqa import implied_times
from hopmm.structures import Sample, View
from hopmm.structures.sample import FRAME
from hopmm.utils.compat.transformers_versions import settle_video_processor

MAX_VISUAL_TOKENS = 4096
_UNTILED = {'do_image_splitting': False, 'crop_to_patches': False, 'do_pan_and_scan': False}
_RESOLUTION_KEYS = {'size', 'min_pixels', 'max_pixels'}
_SCALES = [0.9**step for step in range(30)]
_MOST_FRAMES = 16  # at the base's own rate; `hopmm serve` takes that many by default


class ClipProcessor:
    """Fits each clip's frames to a base. As built, it leaves them separate images of any size."""

    video_input = False
    """See `HoP`, which sets this and the next two."""
    max_visual_tokens = 0
    has_template = False
    """Whether `model.frame_label` puts text before each frame, for which a video has no room."""

    def __init__(self, frames: FrameProcessor) -> None:
        self.frames, self.processor, self.family = frames, frames.processor, frames.family
        self._exported_size: Mapping[str, int] | None = None
        self.has_video = self.family.reads_video and hasattr(self.processor, 'video_processor')
        if self.has_video:
            settle_video_processor(self.processor.video_processor)

    def __repr__(self) -> str:
        return repr(self.frames)

    def sampling(self, given: Mapping | None) -> VideoSampling:
        """Builds `model.video`: by default the base's own rate, and at no rate past the budget."""
        if not given and self.video_input and self.has_video:
            rate = getattr(self.processor.video_processor, 'fps', None)
            given = rate and {'fps': rate, 'min_frames': 2, 'max_frames': _MOST_FRAMES}
        sampling = VideoSampling.from_config(given)
        if not (sampling.fps and self.max_visual_tokens):
            return sampling
        counts = range(sampling.max_frames, 1, -1)
        with torch.device('cpu'):  # also while a model is built on the meta device
            return replace(sampling, max_frames=next(filter(self._has_room_for, counts), 1))

    def times_of(self, sample: Sample) -> list[float]:
        """Returns the frames' times within their clip, if the LLM is to know them."""
        times = [frame.time for frame in sample.frames if frame.time is not None]
        times = times or implied_times(sample.fields, len(sample.frames))
        return clip_times(times, len(sample.frames)) if self.video_input else []

    def is_video(self, sample: Sample) -> bool:
        """Whether the base reads the clip as a video: one camera's frames, in the order of time."""
        if not (self.has_video and (times := self.times_of(sample))) or self.has_template:
            return False
        with naming(sample.origin):
            labels = frame_labels_in(sample.fields, len(times))
        sources = {(frame.camera, frame.pixels.shape) for frame in sample.frames}
        return len(sources) == 1 and not any(labels) and all(a < b for a, b in pairwise(times))

    def rows_of(self, sample: Sample) -> dict[int, FittedFrame]:
        """See `View.rows_of`."""
        frames = sample.frames
        if len(frames) == 1 and isinstance(lone := frames[0], FittedFrame):
            return {0: lone if lone.processor is self.frames else self.fitted(lone.merged[-1])}
        size = self.frames.frames_merged if self.is_video(sample) else 1
        groups = [frames[start : start + size] for start in range(0, len(frames), size)]
        fit, layouts = self._within_budget(sample, [group[-1] for group in groups])
        if fit.video:
            layouts = self._in_a_video(layouts, sample)
        rows = {}
        for end, group, layout in zip(accumulate(map(len, groups)), groups, layouts, strict=True):
            shown = group[-1].pixels, group[-1].time, group[-1].camera
            rows[end - 1] = FittedFrame(
                *shown, merged=group, fit=fit, layout=layout, processor=self.frames
            )
        return rows

    def fitted(self, frame: Frame) -> FittedFrame:
        """Fits a frame as a lone image, unless it is fitted already."""
        return self.rows_of(Sample('', [frame]))[0]

    def processor_arguments(self, sample: Sample) -> dict[str, Any]:
        """Returns what makes transformers' processor treat the whole clip as hopmm does."""
        if self.is_video(sample):
            count = len(sample.frames)
            return self.video_options(count) | as_video_arguments(self.times_of(sample))
        fit = next((row.fit for row in self.rows_of(sample).values()), Fit())
        return {name: value for name, value in json.loads(fit.options).items() if value is not None}

    def video_options(self, frames: int, whole: bool = True) -> dict[str, Any]:
        """Returns the video processor's options for a whole video, or for one row of it."""
        merged = self.frames.frames_merged
        rows = -(-frames // merged)
        tokens = self.max_visual_tokens and max(self.max_visual_tokens // rows, 1)
        videos = self.processor.video_processor
        return self.family.video_options(
            videos, self.frame_size, tokens, rows, rows if whole else 1
        )

    @property
    def frame_size(self) -> Mapping[str, int] | None:
        """The `size` that `model.processor` gives a frame, which may hold in a video too."""
        is_given = _RESOLUTION_KEYS & self.frames.options.keys()
        return dict(self._images.size) if is_given else self._exported_size

    @property
    def video_sizes(self) -> list | None:
        """What `video_options` follow from. A plain export's own settings suit only one length."""
        is_sized = self.has_video and self.video_options(2)
        return [dict(self.processor.video_processor.size), self.frame_size] if is_sized else None

    def restore_video_sizes(self, sizes: Sequence) -> None:
        own, self._exported_size = sizes
        videos = self.processor.video_processor
        videos.size = type(videos.size)(**own)

    def _within_budget(self, sample: Sample, shown: list[Frame]) -> tuple[Fit, list[FrameLayout]]:
        for fit in self._fits(sample):
            layouts = [self.frames.layout(frame, fit) for frame in shown]
            count = sum(layout.image_tokens for layout in layouts)
            if count <= (self.max_visual_tokens or count):
                return fit, layouts
        raise UserError(
            f'{sample.origin}: its {len(sample.frames)} frame(s) take at least {count} visual '
            f'tokens, and model.max_visual_tokens is {self.max_visual_tokens}; raise that, or use '
            'fewer frames'
        )

    def _fits(self, sample: Sample) -> Iterator[Fit]:
        """Yields the ways to process a clip's frames, from the base's own to ever smaller ones."""
        count = len(sample.frames)
        if self.is_video(sample):
            yield Fit(json.dumps(self.video_options(count, whole=False)), video=self._video_digest)
            return
        taken = self._images.valid_kwargs.__annotations__
        untiled = {name: value for name, value in _UNTILED.items() if name in taken}
        in_clip = count > 1 and self.family.tiles_lone_frames_only
        unset = {name: value for name, value in untiled.items() if name not in self.frames.options}
        own = unset if self.times_of(sample) else {}
        yield Fit(json.dumps(own), in_clip=in_clip)
        tokens = max(self.max_visual_tokens // count, 1)
        smaller = own | (self.family.image_options(self.processor, self._images, tokens) or untiled)
        yield from (Fit(json.dumps(smaller), scale, in_clip) for scale in _SCALES)

    def _in_a_video(self, layouts: Sequence[FrameLayout], sample: Sample) -> list[FrameLayout]:
        grid = layouts[0].image_inputs.get('image_grid_thw')
        texts, counts, inputs = describe_video(
            self.processor, self.times_of(sample), len(layouts), grid
        )
        return [
            replace(
                layout,
                before=texts[row],
                span=[FRAME] * counts[row],
                after=texts[-1] if row == len(layouts) - 1 else '',
                video_inputs={} if row else inputs,
            )
            for row, layout in enumerate(layouts)
        ]

    def _has_room_for(self, frames: int) -> bool:
        try:
            self.rows_of(Sample('', outline_video(frames)))
        except UserError:
            return False
        return True

    @cached_property
    def _images(self) -> Any:
        return self.frames.image_processor()

    @cached_property
    def _video_digest(self) -> str:
        return digest_of_settings(self.processor.video_processor.to_dict())


@dataclass(frozen=True)
class ProcessorView(View):
    """A view of the whole frame at its patch grid's size, or without a grid a `size` square."""

    frames: ClipProcessor
    """Its `repr` is in stored heads, under this name."""
    follows_frame_size = True

    def rows_of(self, sample: Sample) -> Mapping[int, Frame]:
        return self.frames.rows_of(sample)

    def shape(self, frame: Frame) -> tuple[int, int]:
        if (grid := self.frames.fitted(frame).layout.patch_grid) is None:
            return super().shape(frame)
        return grid.shape[0] * self.patch_size, grid.shape[1] * self.patch_size
