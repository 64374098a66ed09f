from hopmm.findings import Finding

Region = Finding
"""Another name for it, as in `Hint.find_regions`."""
