"""Plumbing that any part of hopmm may use: files, locks, processes, devices and workarounds."""
