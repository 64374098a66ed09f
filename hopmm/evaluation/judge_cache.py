"""An LLM judge's marks, in an SQLite file that all runs share."""

import hashlib
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from hopmm.errors import UserError
from hopmm.utils.files import make_folder

FORMAT_VERSION = 2

_SECONDS_TO_WAIT_FOR_A_WRITER = 60
_REMEDY = 'name another folder with --judge-cache or judge_cache'
_SCHEMA = """
CREATE TABLE IF NOT EXISTS marks (
    model TEXT, prompt_sha256 TEXT, mark REAL, url TEXT, PRIMARY KEY (url, model, prompt_sha256))
"""
_INSERT = 'INSERT OR IGNORE INTO marks (url, model, prompt_sha256, mark) VALUES (?, ?, ?, ?)'


class MarkCache:
    """The marks of one model at one URL, by prompt. Each is committed as it is put."""

    def __init__(self, database: sqlite3.Connection, url: str, model: str) -> None:
        self._run, self._judge = database.execute, (url, model)

    def get(self, prompt: str) -> float | None:
        query = 'SELECT mark FROM marks WHERE url = ? AND model = ? AND prompt_sha256 = ?'
        found = self._run(query, self._key(prompt)).fetchone()
        return found and found[0]

    def put(self, prompt: str, mark: float) -> None:
        """Stores a mark. If two runs store one for the same prompt, the first is kept."""
        self._run(_INSERT, [*self._key(prompt), mark])

    def _key(self, prompt: str) -> tuple[str, str, str]:
        return *self._judge, hashlib.sha256(prompt.encode()).hexdigest()


@contextmanager
def open_marks(folder: Path, url: str, model: str) -> Iterator[MarkCache]:
    make_folder(folder, _REMEDY)
    with _connect(folder / f'judge-marks-v{FORMAT_VERSION}.sqlite') as database:
        # Version 1 has the same columns, but room for only one URL's mark of a prompt.
        if (path := folder / 'judge-marks-v1.sqlite').exists():
            query = 'SELECT url, model, prompt_sha256, mark FROM marks WHERE url = ? AND model = ?'
            with _connect(path) as earlier:
                marks = earlier.execute(query, (url, model)).fetchall()
            database.execute('BEGIN IMMEDIATE')
            database.executemany(_INSERT, marks)
            database.commit()
        yield MarkCache(database, url, model)


@contextmanager
def _connect(path: Path) -> Iterator[sqlite3.Connection]:
    try:
        connection = sqlite3.connect(path, _SECONDS_TO_WAIT_FOR_A_WRITER, isolation_level=None)
        with closing(connection):
            connection.execute(_SCHEMA)
            yield connection
    except sqlite3.DatabaseError as error:
        raise UserError(f"cannot keep the judge's marks in {path}: {error}; {_REMEDY}") from error
