"""The parts of `hopmm study`, which runs several variants with several seeds and compares them."""
