"""Keeps known noise out of a command's output. Any other warning may matter, and is shown."""

import logging
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from hopmm.errors import HopmmWarning

_NOISE = (
    # What torchao, the OpenMMLab toolboxes and timm do with PyTorch, which a user cannot change.
    r'is an Enum subclass and is now natively supported by torch\.compile',
    r'torch\.meshgrid: in an upcoming release',
    # bitsandbytes, about an optional CPU kernel.
    r'Failed to load CPU gemm_4bit_forward from kernels-community',
    # torchrun, on every start and stop.
    r'Setting OMP_NUM_THREADS environment variable for each process',
    r'Sending process \d+ closing signal',
    r'Received \S+ death signal, shutting down workers',
)


@contextmanager
def without_known_noise() -> Iterator[None]:
    """Hides the warnings in `_NOISE`, unless `PYTHONWARNINGS` is set."""
    if sys.warnoptions:
        yield
        return
    make_record, show = logging.getLogRecordFactory(), warnings.showwarning

    def make_quiet_record(*args: Any, **kwargs: Any) -> logging.LogRecord:
        # A filter would not work, since each of these packages installs its own handlers.
        record = make_record(*args, **kwargs)
        if record.levelno == logging.WARNING and _is_noise(record.getMessage()):
            record.levelno = -1
        return record

    def show_quietly(message: Warning | str, category: type[Warning], *more: Any) -> None:
        if issubclass(category, HopmmWarning):
            print(f'hopmm: warning: {message}', file=sys.stderr)
        elif not _is_noise(str(message)):
            show(message, category, *more)

    with warnings.catch_warnings():
        warnings.showwarning = show_quietly  # type: ignore[assignment]
        logging.setLogRecordFactory(make_quiet_record)
        try:
            yield
        finally:
            logging.setLogRecordFactory(make_record)


def _is_noise(message: str) -> bool:
    return any(re.search(pattern, message) for pattern in _NOISE)
