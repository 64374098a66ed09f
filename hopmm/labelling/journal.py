"""Every answer so far, in an SQLite file beside the output. The output is written from it."""

import json
import sqlite3
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from hopmm.errors import UserError
from hopmm.labelling.inputs import Question
from hopmm.structures import Prediction

FORMAT_VERSION = 3
FIRST_VERSION_UNTIL = 'when version 1 was last written'

# A query is one question about one recording. It is `written` if the last output had it, and
# `listed` if the next output will. Other queries keep their answers in case they are asked again.
_SCHEMA = """
BEGIN;
CREATE TABLE notes (key TEXT PRIMARY KEY, value TEXT);
CREATE TABLE recordings (
    name TEXT PRIMARY KEY, version TEXT, seconds REAL, place INTEGER, file TEXT, columns TEXT);
CREATE TABLE queries (
    id INTEGER PRIMARY KEY, recording TEXT,
    question TEXT, choices TEXT, max_new_tokens INTEGER, listed INTEGER, written INTEGER,
    UNIQUE (recording, question, choices, max_new_tokens));
CREATE TABLE answers (
    query INTEGER, number INTEGER, start REAL, stop REAL,
    prediction TEXT, PRIMARY KEY (query, number));
PRAGMA user_version = 1;
COMMIT;
"""
# Each upgrades the version before it. `identity.py` replaces version 1's `recordings.version`.
_UPGRADES = {
    2: 'ALTER TABLE recordings ADD COLUMN lists_choices INTEGER DEFAULT 0;',
    3: """
    ALTER TABLE recordings ADD COLUMN alias TEXT;
    ALTER TABLE recordings ADD COLUMN content TEXT;
    ALTER TABLE recordings ADD COLUMN context TEXT;
    UPDATE recordings SET alias = name;
    """,
}
_OWN = 'SELECT id FROM queries WHERE recording = ?'


class Entry(NamedTuple):
    """How the journal knows a recording."""

    name: str
    alias: str
    """Its latest `Recording.name`, which changes as it moves."""
    file: str | None
    version: str
    """A digest of its files' sizes and times, and of all that is in `context`."""
    content: str | None
    """A digest of its footage's bytes, and of what a table's row asks about them."""
    context: str | None
    """A digest of what else the model reads: columns, findings and the settings for clips."""


class Query(NamedTuple):
    id: int
    question: Question
    answered: frozenset[int]
    """The numbers of the windows that have an answer. A damaged window has none."""


class WindowAnswer(NamedTuple):
    query: int
    number: int
    """The index of the window, from 0."""
    start: float | None
    end: float | None
    prediction: Prediction


class OutputRow(NamedTuple):
    recording: str
    content: str | None
    file: str | None
    columns: dict[str, Any]
    question: Question
    start: float | None
    end: float | None
    prediction: Prediction


class Journal:
    """The database of a labelling job. Changes are saved only by `commit`."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._run, self._run_many = database.execute, database.executemany
        self.commit = database.commit

    def note(self, key: str) -> Any:
        found = self._run('SELECT value FROM notes WHERE key = ?', [key]).fetchone()
        return found and json.loads(found[0])

    def set_note(self, key: str, value: Any) -> None:
        self._run('REPLACE INTO notes VALUES (?, ?)', [key, json.dumps(value)])

    @property
    def is_empty(self) -> bool:
        return not self._run('SELECT 1 FROM answers').fetchone()

    @property
    def is_unused(self) -> bool:
        return not self._run('SELECT 1 FROM notes').fetchone()

    def clear(self) -> None:
        for table in ('answers', 'queries', 'recordings'):
            self._run(f'DELETE FROM {table}')

    def list_as_written(self, has_output: bool) -> None:
        """Resets the listed queries to those in the last output, at the start of a run.

        Queries that an interrupted run added are left out, unless they are asked again.
        """
        self._run(
            'UPDATE queries SET listed = written AND ?, written = written AND ?', [has_output] * 2
        )

    def mark_written(self) -> None:
        self._run('UPDATE queries SET written = listed')

    def list_only(self, names: Iterable[str]) -> None:
        others = {name for (name,) in self._run('SELECT name FROM recordings')}.difference(names)
        self._run_many('UPDATE queries SET listed = 0 WHERE recording = ?', zip(others))

    def forget(self, name: str) -> None:
        self._run(f'DELETE FROM answers WHERE query IN ({_OWN})', [name])
        self._run('DELETE FROM queries WHERE recording = ?', [name])
        self._run('DELETE FROM recordings WHERE name = ?', [name])

    def entries(self) -> list[Entry]:
        found = self._run(f'SELECT {", ".join(Entry._fields)} FROM recordings ORDER BY place, file')
        return list(map(Entry._make, found))

    def enter(
        self, entry: Entry, columns: Mapping, is_same: bool, lists_choices: bool, place: int
    ) -> float | None:
        """Registers a recording, and returns its video's length if that is known.

        Its answers are deleted unless it `is_same`, and so are those to another prompt for choices.
        """
        name = entry.name
        query = 'SELECT lists_choices, seconds, version FROM recordings WHERE name = ?'
        listed_choices, seconds, version = self._run(query, [name]).fetchone() or (None, None, '')
        if not is_same:
            seconds = None
            self._run(f'DELETE FROM answers WHERE query IN ({_OWN})', [name])
        elif listed_choices != lists_choices:
            self._run(f"DELETE FROM answers WHERE query IN ({_OWN} AND choices != '[]')", [name])
        row = entry._asdict() | dict(seconds=seconds, place=place, lists_choices=lists_choices)
        row['columns'] = json.dumps(columns, default=str)
        self._run(f'REPLACE INTO recordings ({", ".join(row)}) VALUES (:{", :".join(row)})', row)
        return seconds if version == entry.version else None  # version 1 trusted headers

    def set_length(self, name: str, seconds: float, is_whole: bool) -> None:
        """Records a video's length, and deletes the answers that were based on another.

        A video that is not whole keeps no length, so that each run opens it and names its fault.
        """
        (known,) = self._run('SELECT seconds FROM recordings WHERE name = ?', [name]).fetchone()
        if known not in (None, seconds):
            self._run(f'DELETE FROM answers WHERE query IN ({_OWN})', [name])
        kept = seconds if is_whole else None
        self._run('UPDATE recordings SET seconds = ? WHERE name = ?', [kept, name])

    def ask(self, name: str, question: Question, max_new_tokens: int) -> None:
        """Lists a question for the output, replacing it if its choices or length limit changed."""
        length = 0 if question.choices else max_new_tokens
        key = dict(name=name, text=question.text, choices=json.dumps(question.choices), n=length)
        same_text = 'recording = :name AND question = :text'
        is_this = 'choices = :choices AND max_new_tokens = :n'
        self._run(
            'INSERT OR IGNORE INTO queries VALUES (NULL, :name, :text, :choices, :n, 0, 0)', key
        )
        self._run(f'UPDATE queries SET listed = ({is_this}) WHERE {same_text}', key)

    def listed_queries(self, name: str) -> list[Query]:
        found = self._run(
            'SELECT id, question, choices, '
            '(SELECT json_group_array(number) FROM answers WHERE query = id) '
            'FROM queries WHERE recording = ? AND listed ORDER BY id',
            [name],
        )
        return [
            Query(number, Question(text, tuple(json.loads(choices))), frozenset(json.loads(done)))
            for number, text, choices, done in found
        ]

    def add(self, answers: Iterable[WindowAnswer]) -> None:
        rows = ((*each[:-1], json.dumps(vars(each.prediction))) for each in answers)
        self._run_many('INSERT INTO answers VALUES (?, ?, ?, ?, ?)', rows)

    def listed_choices(self) -> list[Sequence[str]]:
        """Returns each distinct list of choices. An open question has an empty list."""
        found = self._run('SELECT choices FROM queries WHERE listed GROUP BY 1 ORDER BY min(id)')
        return [json.loads(choices) for (choices,) in found]

    def listed_columns(self) -> Iterator[Mapping[str, Any]]:
        """Yields the input table's columns for each listed recording."""
        found = self._run(
            'SELECT columns FROM recordings WHERE name IN '
            '(SELECT recording FROM queries WHERE listed) ORDER BY place'
        )
        return (json.loads(columns) for (columns,) in found)

    def rows_by_recording(self) -> list[int]:
        found = self._run(
            'SELECT count(*) FROM queries JOIN answers ON query = id WHERE listed '
            'GROUP BY recording'
        )
        return [count for (count,) in found]

    def rows(self) -> Iterator[OutputRow]:
        """Yields the output rows, sorted by table row or file name, then by time and question."""
        found = self._run(
            'SELECT name, content, file, columns, question, choices, start, stop, prediction '
            'FROM recordings JOIN queries ON recording = name JOIN answers ON query = id '
            'WHERE listed ORDER BY place, alias, number, id'
        )
        for *place, columns, text, choices, start, end, saved in found:
            question = Question(text, tuple(json.loads(choices)))
            prediction = Prediction(**json.loads(saved))
            yield OutputRow._make([*place, json.loads(columns), question, start, end, prediction])


def journal_path(out: Path) -> Path:
    return out.with_name(f'{out.name}.progress')


@contextmanager
def open_journal(out: Path) -> Iterator[Journal]:
    path = journal_path(out)
    try:
        with closing(sqlite3.connect(path)) as database:
            (version,) = database.execute('PRAGMA user_version').fetchone()
            if version > FORMAT_VERSION:
                raise UserError(
                    f'{path}: format version {version}, and this hopmm reads {FORMAT_VERSION}; '
                    'upgrade'
                )
            if not version:
                database.executescript(_SCHEMA)
            journal = Journal(database)
            if upgrades := [script for n, script in _UPGRADES.items() if n > version]:
                database.executescript(
                    f'BEGIN; {"".join(upgrades)} PRAGMA user_version = {FORMAT_VERSION};'
                )
                if version < 2 and not journal.is_unused:
                    journal.set_note(FIRST_VERSION_UNTIL, path.stat().st_mtime_ns)
                journal.commit()
            try:
                yield journal
            finally:
                database.rollback()
                if journal.is_unused:
                    path.unlink()
    except sqlite3.DatabaseError as error:
        raise UserError(f'cannot use {path}, which keeps the answers so far: {error}') from error
