"""The text that tells the LLM which frame is which."""

from string import Formatter
from typing import Any

from hopmm.errors import UserError, first_line
from hopmm.structures import Sample

_EXAMPLE: dict[str, Any] = {'camera': 'front', 'time': 0.0, 'elapsed': 0.0, 'number': 1}
_COLUMNS = {'camera': 'cameras', 'time': 'times', 'elapsed': 'times'}


class FrameLabels:
    """Fills a template, such as `'{camera}, {time:.1f} s:'`, for each frame of a sample.

    Its fields are `camera`, `time` in seconds, `elapsed` since the clip's earliest frame, and
    `number`, from 1.
    """

    def __init__(self, template: str) -> None:
        try:
            self.fields = {f for _, f, _, _ in Formatter().parse(template) if f is not None}
            if unknown := sorted(self.fields - _EXAMPLE.keys()):
                raise ValueError(f'{{{unknown[0]}}} is none of {", ".join(_EXAMPLE)}')
            template.format(**_EXAMPLE)
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            raise UserError(f'frame_label {template!r}: {first_line(error)}') from error
        self.template = template

    def __call__(self, sample: Sample) -> list[str]:
        start = min((frame.time for frame in sample.frames if frame.time is not None), default=0)
        labels = []
        for number, frame in enumerate(sample.frames, start=1):
            time = None if frame.time is None else float(frame.time)
            elapsed = None if time is None else time - start
            values = {'camera': frame.camera, 'time': time, 'elapsed': elapsed, 'number': number}
            if missing := sorted(_COLUMNS[name] for name in self.fields if values[name] is None):
                raise UserError(
                    f'{sample.origin}: the model labels each frame as {self.template!r}, and '
                    f'frame {number} has no {missing[0][:-1]}; give "{missing[0]}", one for each'
                )
            labels.append(self.template.format(**values))
        return labels
