"""Workarounds for other packages, one a file. Each says when it can go."""
