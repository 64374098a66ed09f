"""From image and video files to frames. Nothing here imports torch."""

from hopmm.media.footage import Footage
from hopmm.media.sampling import VideoSampling

__all__ = ['Footage', 'VideoSampling']
