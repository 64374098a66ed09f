"""One job's process: `python -m benchmarking.gpu_report.worker KIND ARGUMENTS FILE`."""

import json
import sys
import traceback
from importlib import import_module
from pathlib import Path
from typing import Any

from benchmarking.gpu_report.plan import Figures
from hopmm.errors import first_line
from hopmm.utils.files import write_text
from hopmm.utils.processes import end_with_parent


def main(kind: str, arguments: str, file: str) -> None:
    end_with_parent()
    figures: Figures = {}

    def note(**more: Any) -> None:
        figures.update(more)
        write_text(Path(file), json.dumps(figures))

    try:
        import_module(f'{__package__}.{kind}').measure(note, **json.loads(arguments))
    except Exception as error:
        traceback.print_exc()
        if type(error).__name__ == 'OutOfMemoryError':  # by name: torch's import may be the fault
            note(failed='out of GPU memory')
        else:
            note(failed=f'{type(error).__name__}: {first_line(error)[:200]}')


if __name__ == '__main__':
    main(*sys.argv[1:])
