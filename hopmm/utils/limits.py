"""Sizes past which input is refused. They lie far above what driving data holds."""

MAX_WORKBOOK_BYTES = 500_000_000
"""The unpacked size of an xlsx file, without its pictures."""
MAX_CELL_BYTES = 1_000_000
"""The size of one xlsx cell. Excel's own limit is 32,767 characters."""
MAX_ROW_GROUP_BYTES = 1_000_000_000
"""The size of a parquet row group with images or videos, which is loaded whole."""
MAX_PIXELS = 80_000_000
"""The pixels in one image or video frame. 8K has 33 million."""
MAX_SIDE = 16_384
MAX_FRAMES = 1_024
"""The number of frames in one clip."""
MAX_CLIP_PIXELS = 300_000_000
"""The pixels in all frames of one clip, at 3 bytes each. 32 frames of 4K have 265 million."""
MAX_MEMBER_BYTES = 500_000_000
"""The size of an image or a video in a zip archive, which is unpacked into memory."""
MAX_CHARACTERS = 100_000
"""The length of a question or an answer."""
MAX_CHOICES = 100
"""The number of choices of one question."""
MAX_OVERLAP = 50
"""How many windows may cover one moment of a video. Their frames wait in memory."""
ENGINE_TIMEOUT = 60
"""Seconds that a remote engine may take for a token, by default."""
ENDPOINT_WORKERS = 16
"""Concurrent requests to an endpoint, by default."""
