"""Detections and segmentations: the `Finding` type, file readers, and descriptions in words."""

from hopmm.readers.findings.finding import Finding

__all__ = ['Finding']
