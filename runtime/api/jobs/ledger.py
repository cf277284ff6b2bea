"""What a job has seen and finished. It lives in a temporary database, so memory does not grow with the input."""

import sqlite3
from collections.abc import Iterable, Iterator


class Ledger:
    def __init__(self) -> None:
        self._database = sqlite3.connect("")
        self._database.executescript(
            """PRAGMA journal_mode = OFF;
            CREATE TABLE seen (id BLOB PRIMARY KEY, line INTEGER) WITHOUT ROWID;
            CREATE TABLE done (id BLOB, sample INTEGER, PRIMARY KEY (id, sample)) WITHOUT ROWID;
            CREATE TABLE started (id BLOB PRIMARY KEY, digest TEXT) WITHOUT ROWID;
            CREATE TABLE sorting (first, second, third, PRIMARY KEY (first, second, third)) WITHOUT ROWID;"""
        )

    def _run(self, statement: str, key: str, *values: object) -> sqlite3.Cursor:
        try:
            return self._database.execute(statement, (key.encode(), *values))
        except sqlite3.OperationalError as error:
            raise OSError(f"cannot keep track of ids in the temporary folder: {error}") from error

    def first_line_of(self, key: str, line: int) -> int:
        """Where this id first stood, which is `line` if it is new."""
        self._run("INSERT OR IGNORE INTO seen VALUES (?, ?)", key, line)
        return self._run("SELECT line FROM seen WHERE id = ?", key).fetchone()[0]

    def mark_done(self, key: str, sample: int) -> None:
        self._run("INSERT OR IGNORE INTO done VALUES (?, ?)", key, sample)

    def done(self, key: str) -> set[int]:
        return {sample for (sample,) in self._run("SELECT sample FROM done WHERE id = ?", key)}

    def mark_started(self, key: str, digest: str) -> None:
        self._run("INSERT OR REPLACE INTO started VALUES (?, ?)", key, digest)

    def take_started(self, key: str) -> str | None:
        """The digest that an earlier run recorded for this id, once."""
        found = self._run("SELECT digest FROM started WHERE id = ?", key).fetchone()
        self._run("DELETE FROM started WHERE id = ?", key)
        return found and found[0]

    def any_started(self) -> str | None:
        found = self._database.execute("SELECT id FROM started LIMIT 1").fetchone()
        return found and found[0].decode()

    def sort(self, triples: Iterable[tuple[int, int, int]]) -> Iterator[tuple[int, int, int]]:
        try:
            for triple in triples:
                self._database.execute("INSERT INTO sorting VALUES (?, ?, ?)", triple)
        except sqlite3.OperationalError as error:
            raise OSError(f"cannot sort the output in the temporary folder: {error}") from error
        return self._database.execute("SELECT * FROM sorting ORDER BY first, second, third")
