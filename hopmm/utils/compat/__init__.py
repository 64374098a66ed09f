"""Workarounds for other packages. Each says what it works around."""
