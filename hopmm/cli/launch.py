"""Runs torchrun, but omits its traceback when a rank has already reported the error."""

import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.run import main

from hopmm.cli.running import EXPLAINED_MARK, without_known_noise
from hopmm.utils.processes import end_with_parent, exiting_at_second_ctrl_c, tied_to_this_process

if __name__ == '__main__':
    # After SIGTERM the processes finish their step and save, which outlasts torchrun's 30 seconds.
    os.environ.setdefault('TORCH_ELASTIC_SHUTDOWN_TIMEOUT', '1800')
    end_with_parent()
    os.environ.update(tied_to_this_process())
    with TemporaryDirectory() as folder, without_known_noise(), exiting_at_second_ctrl_c():
        mark = Path(folder, 'explained')
        os.environ[EXPLAINED_MARK] = str(mark)
        try:
            main()
        except SignalException as error:
            sys.exit(128 + error.sigval)
        except ChildFailedError:
            if not mark.exists():
                raise
            sys.exit(int(mark.read_text() or 2))
