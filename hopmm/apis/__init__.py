"""The Python API behind the `hopmm` commands."""
