"""torchrun, without tracebacks when a process ends on an error that it has already explained."""

import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.run import main

from hopmm.cli import EXPLAINED_MARK

if __name__ == '__main__':
    with TemporaryDirectory() as folder:
        mark = Path(folder, 'explained')
        os.environ[EXPLAINED_MARK] = str(mark)
        try:
            main()
        except ChildFailedError:
            if not mark.exists():
                raise
            sys.exit(2)
