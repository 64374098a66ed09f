import sys


def peak_host_bytes() -> int:
    """Returns this process's peak resident memory, or 0 on Windows, which lacks `resource`."""
    if sys.platform == 'win32':
        return 0
    import resource

    unit = 1 if sys.platform == 'darwin' else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
