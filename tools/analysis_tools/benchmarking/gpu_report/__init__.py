"""Measures hopmm on one GPU and writes a Markdown report. `tools/gpu_report.py` runs it.

`plan` lists the jobs, `running` gives each a `worker` process, and `page` writes up their figures.
Only the workers import torch, so each has the whole card.
"""
