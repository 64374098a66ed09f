"""The Python API behind the `hopmm` commands."""

import hopmm.registry  # noqa: F401  (explains a broken OpenCV before mmengine trips over it)
