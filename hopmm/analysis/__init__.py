"""Measures a model's parameters, FLOPs, memory and attention."""
