"""What one GPU makes of hopmm, as one Markdown file. `tools/gpu_report.py` calls it.

`plan` lists the jobs, `running` gives each a `worker` process, and `page` writes up their figures.
Only the workers import torch, so each has the whole card.
"""
