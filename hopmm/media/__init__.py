"""From image and video files to frames. Nothing here imports torch."""

from hopmm.media.footage import Footage, VideoSampling

__all__ = ['Footage', 'VideoSampling']
