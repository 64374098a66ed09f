"""hopmm beside a peer, in one run. `tools/analysis_tools/benchmark.py` calls it."""
