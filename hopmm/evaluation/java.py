"""Runs the Java programs inside pycocoevalcap.

Its own wrappers write into the package's folder, and wait for ever when Java fails.
"""

import re
import shutil
import subprocess
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from hopmm.errors import UserError
from hopmm.utils.extras import import_extra


def import_coco(module: str) -> Any:
    return import_extra(
        f'pycocoevalcap.{module}', 'captions', 'BLEU, METEOR, ROUGE, CIDEr or SPICE'
    )


def java_version() -> int | None:
    """None without a Java that runs; macOS has a `java` that only says how to get one."""
    program = shutil.which('java')
    return None if program is None else _version_of(program)


def pipe_through_java(module: Any, arguments: Sequence[str], lines: Sequence[str]) -> list[str]:
    """Runs in the folder of pycocoevalcap's `module`, and gives a line for each line."""
    if not lines:
        return []
    done = subprocess.run(
        ['java', '-Xmx2G', '-Dfile.encoding=UTF-8', '-Duser.language=en', *arguments],
        cwd=Path(module.__file__).parent,
        input=''.join(f'{line}\n' for line in lines),
        capture_output=True,
        encoding='utf-8',
        errors='replace',
    )
    if done.returncode:
        cause = ' '.join((done.stderr or done.stdout).split())
        raise UserError(f'Java failed in {module.__name__}: {cause:.300}')
    replies = done.stdout.removesuffix('\n').split('\n')
    if len(replies) != len(lines):
        raise UserError(f'{module.__name__} gave {len(replies)} lines for {len(lines)}')
    return replies


@cache
def _version_of(program: str) -> int | None:
    report = subprocess.run([program, '-version'], capture_output=True, text=True, errors='replace')
    match = re.search(r'version "(?:1\.)?(\d+)', report.stderr)
    return int(match[1]) if match else None
