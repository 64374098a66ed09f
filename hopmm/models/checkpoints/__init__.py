"""Saves and loads checkpoints, and opens exports and peft's LoRA folders."""

from hopmm.moved import moved_attributes

__getattr__ = moved_attributes(__name__)
