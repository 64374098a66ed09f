"""Prepares a model to run: sets its device, precision, sharding and feature cache."""

from hopmm.runtime.building import build_model
from hopmm.runtime.disk_cache import DiskFeatureCache
from hopmm.runtime.feature_cache import MemoryFeatureCache
from hopmm.runtime.sharding import FSDP2

__all__ = ['FSDP2', 'DiskFeatureCache', 'MemoryFeatureCache', 'build_model']
