"""Fusions, which mix the hints into the visual tokens."""
