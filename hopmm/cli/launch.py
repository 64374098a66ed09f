"""torchrun, without its traceback when a process ends on an error that it has already explained."""

import sys

from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.run import main

if __name__ == '__main__':
    try:
        main()
    except ChildFailedError as error:
        codes = [failure.exitcode for failure in error.failures.values()]
        if 2 not in codes:
            raise
        sys.exit(2)
