"""Efficient HoP: two light heads on the encoder's own features, and how each is trained."""
