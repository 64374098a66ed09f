"""mmengine prints hundreds of lines before a run starts, which bury progress and errors.

Can be removed when its logger takes one level for the console and another for the file.
"""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from functools import partial

from mmengine.logging import MMLogger

_FILE_ONLY = (
    'System environment:',
    'Config:\n',
    'Hooks will be executed',
    'paramwise_options --',
    'is skipped since',
    'is duplicate. It is skipped',
    'Exp name:',
    'The prefix is not set in metric class',
)


def keep_console_short(logger: logging.Logger) -> None:
    for handler in logger.handlers:
        if not isinstance(handler, logging.FileHandler):
            handler.addFilter(lambda record: not any(s in str(record.msg) for s in _FILE_ONLY))


def raise_write_errors(logger: logging.Logger) -> None:
    """Raises the log file's write errors. On a full disk, `logging` prints a traceback per line."""

    def handle_error(handler: logging.FileHandler, record: logging.LogRecord) -> None:
        error = sys.exc_info()[1]
        if isinstance(error, OSError):
            logger.removeHandler(handler)  # the logger outlives the run
            raise OSError(error.errno, error.strerror, handler.baseFilename)
        logging.FileHandler.handleError(handler, record)

    for handler in logger.handlers:
        if isinstance(handler, logging.FileHandler):
            handler.handleError = partial(handle_error, handler)  # type: ignore[method-assign]


@contextmanager
def quiet_initialisation() -> Iterator[None]:
    """Silences the two lines that `BaseModule.init_weights` logs for each tensor."""

    def is_shown(record: logging.LogRecord) -> bool:
        return record.levelno > logging.INFO

    logger = MMLogger.get_current_instance()
    logger.addFilter(is_shown)
    try:
        yield
    finally:
        logger.removeFilter(is_shown)


@contextmanager
def quiet_config_parsing() -> Iterator[None]:
    """Silences mmengine's message on stdout for each environment variable that a config reads."""

    def is_shown(record: logging.LogRecord) -> bool:
        return 'to replace item in config' not in str(record.msg)

    with redirect_stdout(sys.stderr):
        logger = MMLogger.get_current_instance()
        logger.addFilter(is_shown)
        try:
            yield
        finally:
            logger.removeFilter(is_shown)
