"""Benchmarks of hopmm against other libraries. `tools/analysis_tools/benchmark.py` runs them."""
