"""mmengine prints hundreds of lines before a run starts, which bury progress and errors.

Can go when its logger takes one level for the console and another for the file.
"""

import logging

_FILE_ONLY = (
    'System environment:',
    'Config:\n',
    'Hooks will be executed',
    'Distributed training is not used',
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
