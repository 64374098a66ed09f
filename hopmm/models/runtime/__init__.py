"""Prepares a model to run: sets its device, precision, sharding and feature cache."""

from hopmm.models.feature_cache import MemoryFeatureCache
from hopmm.models.runtime.building import build_model
from hopmm.models.runtime.disk_cache import DiskFeatureCache
from hopmm.models.runtime.sharding import FSDP2

__all__ = ['FSDP2', 'DiskFeatureCache', 'MemoryFeatureCache', 'build_model']
