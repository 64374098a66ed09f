"""Sizes past which input is refused. They lie far above what driving data holds."""

MAX_WORKBOOK_BYTES = 500_000_000
"""Of an xlsx once unpacked, without its pictures."""
MAX_CELL_BYTES = 1_000_000
"""Of a cell of an xlsx. Excel's own limit is 32,767 characters."""
MAX_ROW_GROUP_BYTES = 1_000_000_000
"""Of a parquet row group that holds images or videos, which is loaded whole."""
MAX_PIXELS = 80_000_000
"""Of an image or a video's frame. 8K is 33 million."""
MAX_SIDE = 16_384
MAX_FRAMES = 1_024
"""Of one clip."""
MAX_CLIP_PIXELS = 300_000_000
"""Of one clip's frames together, which take 3 bytes a pixel. 32 frames of 4K are 265 million."""
MAX_MEMBER_BYTES = 500_000_000
"""Of an image or a video in a zip archive, which is unpacked into memory."""
MAX_CHARACTERS = 100_000
"""Of a question or an answer."""
MAX_CHOICES = 100
"""Of one question."""
MAX_OVERLAP = 50
"""How many windows may cover one moment of a video. Their frames wait in memory."""
ENGINE_TIMEOUT = 60
"""Seconds that a remote engine may take for a token, by default."""
