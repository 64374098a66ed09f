"""Tone-maps HDR video (BT.2100) to the standard range (BT.709) that models were trained on."""

from functools import cache

import numpy as np
from PIL import Image, ImageFilter

_PQ, _HLG = 16, 18  # transfer characteristics in H.273
_WHITE = 170  # nits; this puts BT.2408's grey card and white surface where a camera would
_KNEE = 0.8  # the share of white above which highlights are compressed
_TABLE_SIZE = 52  # a node at every fifth of the 256 levels
_BT2020_LUMINANCE = np.array([0.2627, 0.6780, 0.0593])
_BT2020_TO_BT709 = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]]
)


def tone_map(pixels: np.ndarray, transfer: int) -> np.ndarray:
    """Returns uint8 RGB in standard range. Pixels that are not PQ or HLG stay as they are."""
    if transfer not in (_PQ, _HLG):
        return pixels
    return np.asarray(Image.fromarray(pixels).filter(_lookup_table(transfer)))


@cache
def _lookup_table(transfer: int) -> ImageFilter.Color3DLUT:
    levels = np.linspace(0, 1, _TABLE_SIZE)
    signal = np.stack(np.meshgrid(levels, levels, levels, indexing='ij')[::-1], axis=-1)
    nits = _pq_nits(signal) if transfer == _PQ else _hlg_nits(signal)
    light = (nits @ _BT2020_TO_BT709.T / _WHITE).clip(1e-9)
    peak = light.max(axis=-1, keepdims=True)  # one gain for all channels keeps a red light red
    shoulder = _KNEE + (1 - _KNEE) * np.tanh((peak - _KNEE) / (1 - _KNEE))
    light *= np.where(peak > _KNEE, shoulder / peak, 1)
    return ImageFilter.Color3DLUT(_TABLE_SIZE, (light ** (1 / 2.4)).astype(np.float32))


def _pq_nits(signal: np.ndarray) -> np.ndarray:
    power = signal ** (1 / 78.84375)
    ratio = (power - 0.8359375).clip(0) / (18.8515625 - 18.6875 * power)
    return 10_000 * ratio ** (1 / 0.1593017578125)


def _hlg_nits(signal: np.ndarray) -> np.ndarray:
    """The light from a display of 1,000 nits."""
    bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
    scene = np.where(signal <= 0.5, signal**2 / 3, bright)
    return 1000 * scene * (scene @ _BT2020_LUMINANCE)[..., None] ** 0.2
