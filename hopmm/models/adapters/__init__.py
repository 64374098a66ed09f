from hopmm.models.adapters.base import Adapter
from hopmm.models.adapters.mlp import MLPAdapter
from hopmm.models.adapters.patch_merger import PatchMergerAdapter
from hopmm.models.adapters.pixel_shuffle import PixelShuffleAdapter

__all__ = ['Adapter', 'MLPAdapter', 'PatchMergerAdapter', 'PixelShuffleAdapter']
