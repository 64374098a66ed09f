"""Weights in and out: other people's (`hub`, `pretrained`) and hopmm's own (`folder`)."""
