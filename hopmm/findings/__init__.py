"""What perception finds in a frame: the type, users' files of it, and its telling in words."""

from hopmm.findings.finding import Finding

__all__ = ['Finding']
