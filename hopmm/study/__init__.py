"""Variants times seeds, from a study file to its tables. `hopmm study` calls it."""
