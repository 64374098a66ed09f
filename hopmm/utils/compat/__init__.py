"""Workarounds for other packages, one per file. Each says when it can be removed."""
