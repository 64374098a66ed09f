"""An LLM judge's marks, in an SQLite file that all runs share."""

import hashlib
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from hopmm.errors import UserError
from hopmm.files import make_folder

FORMAT_VERSION = 1

_SECONDS_TO_WAIT_FOR_A_WRITER = 60
_SCHEMA = """
CREATE TABLE IF NOT EXISTS marks (
    model TEXT, prompt_sha256 TEXT, mark REAL, url TEXT, PRIMARY KEY (model, prompt_sha256))
"""


class Mark(NamedTuple):
    value: float
    url: str
    """Of the endpoint that gave it."""


class MarkCache:
    """One judge's marks, by prompt. Each is committed as it is put."""

    def __init__(self, database: sqlite3.Connection, model: str) -> None:
        self._run, self._model = database.execute, model

    def get(self, prompt: str) -> Mark | None:
        query = 'SELECT mark, url FROM marks WHERE model = ? AND prompt_sha256 = ?'
        found = self._run(query, self._key(prompt)).fetchone()
        return found and Mark(*found)

    def put(self, prompt: str, mark: Mark) -> None:
        """Stores a mark. If two runs store one for the same prompt, the first is kept."""
        self._run('INSERT OR IGNORE INTO marks VALUES (?, ?, ?, ?)', [*self._key(prompt), *mark])

    def _key(self, prompt: str) -> tuple[str, str]:
        return self._model, hashlib.sha256(prompt.encode()).hexdigest()


@contextmanager
def open_marks(folder: Path, model: str) -> Iterator[MarkCache]:
    path = folder / f'judge-marks-v{FORMAT_VERSION}.sqlite'
    remedy = 'name another folder with --judge-cache or judge_cache'
    make_folder(folder, remedy)
    try:
        connection = sqlite3.connect(path, _SECONDS_TO_WAIT_FOR_A_WRITER, isolation_level=None)
        with closing(connection):
            connection.execute(_SCHEMA)
            yield MarkCache(connection, model)
    except sqlite3.DatabaseError as error:
        raise UserError(f"cannot keep the judge's marks in {path}: {error}; {remedy}") from error
