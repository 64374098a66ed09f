"""Keeps other packages' warnings, which a user can do nothing about, out of a command's output."""

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from hopmm.errors import HopmmWarning

_LOGGERS = (
    *('bitsandbytes', 'huggingface_hub', 'kernels', 'matplotlib', 'peft', 'timm'),
    *('torch', 'torchao', 'transformers'),
)


@contextmanager
def only_own_warnings() -> Iterator[None]:
    """Hides warnings that are not hopmm's. Set `PYTHONWARNINGS=default` to see them all."""
    if sys.warnoptions:
        yield
        return
    make_record = logging.getLogRecordFactory()

    def make_quiet_record(*args: Any, **kwargs: Any) -> logging.LogRecord:
        # Setting the loggers' levels would not work, since these packages reset them on import.
        record = make_record(*args, **kwargs)
        if record.levelno == logging.WARNING and str(record.name).partition('.')[0] in _LOGGERS:
            record.levelno = -1
        return record

    with warnings.catch_warnings():
        warnings.showwarning = _show_own
        logging.setLogRecordFactory(make_quiet_record)
        try:
            yield
        finally:
            logging.setLogRecordFactory(make_record)


def _show_own(message: Warning | str, category: type[Warning], *_: Any, **__: Any) -> None:
    if issubclass(category, HopmmWarning):
        print(f'hopmm: warning: {message}', file=sys.stderr)
