import sys


def peak_host_bytes() -> int:
    """The most memory that this process has held. 0 on Windows, which keeps no such count here."""
    if sys.platform == 'win32':
        return 0
    import resource

    unit = 1 if sys.platform == 'darwin' else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
