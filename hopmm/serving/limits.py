"""The server's limits. The command line reads them, so this imports nothing heavy."""

from dataclasses import dataclass, field, fields
from typing import Any

from hopmm.errors import require_positive_int


def _limit(default: int, meaning: str) -> Any:
    return field(default=default, metadata={'help': meaning})


@dataclass(frozen=True)
class Limits:
    """The server's limits. Each is also a flag of `hopmm serve`.

    Args:
        max_body_mb: The size of a request's body or of an upload, in MB.
        max_megapixels: The total size of a request's images, in megapixels.
        max_frames: The number of images in a request, including the frames sampled from its videos.
        max_tokens: The length of an answer, in tokens.
        max_batch: The number of requests that run in one batch.
        max_queue: The number of requests that wait or run. Further requests get the status 429.
        max_video_frames: The total number of frames in an uploaded video, before sampling.
    """

    max_body_mb: int = _limit(32, 'the largest request body or upload, in MB')
    max_megapixels: int = _limit(64, "the largest total size of a request's images")
    max_frames: int = _limit(16, 'the most images and sampled video frames in a request')
    max_tokens: int = _limit(512, 'the longest answer, in tokens')
    max_batch: int = _limit(8, 'the most requests in one batch')
    max_queue: int = _limit(32, 'the most requests that wait or run; the next gets 429')
    max_video_frames: int = _limit(3600, 'the most frames in an uploaded video, before sampling')

    def __post_init__(self) -> None:
        for limit in fields(self):
            require_positive_int(f'--{limit.name.replace("_", "-")}', getattr(self, limit.name))
