from hopmm.readers.findings import Finding

Region = Finding
"""An alias of `Finding`, which `Hint.find_regions` uses."""
