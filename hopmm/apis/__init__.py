"""What the command line does, for use from Python."""

import hopmm.registry  # noqa: F401  (explains a broken OpenCV before mmengine trips over it)
