"""What a training run saves and loads."""

from hopmm.moved import moved_attributes

__getattr__ = moved_attributes(__name__)
