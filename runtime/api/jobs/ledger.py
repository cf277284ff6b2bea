"""What a job has seen and finished. It lives in a temporary database, so memory does not grow with the input."""

import sqlite3
from collections.abc import Iterable, Iterator

_TABLES = """
-- The line on which each id of the input first stands.
CREATE TABLE seen (id TEXT PRIMARY KEY, line INTEGER) WITHOUT ROWID;
-- What earlier runs left: finished samples, the digests of started and of failed rows, and the ids of error rows.
CREATE TABLE done (id TEXT, sample INTEGER, PRIMARY KEY (id, sample)) WITHOUT ROWID;
CREATE TABLE started (id TEXT PRIMARY KEY, digest TEXT) WITHOUT ROWID;
CREATE TABLE failed (id TEXT PRIMARY KEY, digest TEXT) WITHOUT ROWID;
CREATE INDEX failed_by_digest ON failed (digest);
-- `in_output` and `in_input` count the rows that have the id there.
CREATE TABLE errors (id TEXT PRIMARY KEY, in_output INTEGER, in_input INTEGER, has_moved INTEGER) WITHOUT ROWID;
-- For putting the output in order: the input line of each error row, and the place of every row.
CREATE TABLE error_lines (id TEXT, line INTEGER);
CREATE INDEX error_lines_by_id ON error_lines (id);
CREATE TABLE sorting (first, second, third, PRIMARY KEY (first, second, third)) WITHOUT ROWID;
"""


class Ledger:
    def __init__(self) -> None:
        self._database = sqlite3.connect("")
        self._database.executescript("PRAGMA journal_mode = OFF;" + _TABLES)

    def _run(self, statement: str, *values: object) -> sqlite3.Cursor:
        try:
            return self._database.execute(statement, values)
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

    def mark_failed(self, key: str, digest: str) -> None:
        self._run("INSERT OR REPLACE INTO failed VALUES (?, ?)", key, digest)

    def forget_starts_that_failed(self) -> None:
        """A row that started and gave only an error may be mended or removed, since no result depends on it."""
        has_failed = "id IN (SELECT id FROM errors) OR (id, digest) IN (SELECT * FROM failed)"
        self._run(f"DELETE FROM started WHERE ({has_failed}) AND id NOT IN (SELECT id FROM done)")

    def take_started(self, key: str) -> str | None:
        """The digest that an earlier run recorded for this id, once."""
        found = self._run("SELECT digest FROM started WHERE id = ?", key).fetchone()
        self._run("DELETE FROM started WHERE id = ?", key)
        return found and found[0]

    def any_started(self) -> str | None:
        found = self._run("SELECT id FROM started LIMIT 1").fetchone()
        return found and found[0]

    def mark_error(self, key: str) -> None:
        self._run("INSERT OR IGNORE INTO errors VALUES (?, 0, 0, FALSE)", key)
        self._run("UPDATE errors SET in_output = in_output + 1 WHERE id = ?", key)

    def mark_in_input(self, key: str, digest: str) -> None:
        """A row with no id of its own gets another when a row is added above it. Its digest shows that it has moved."""
        self._run("UPDATE errors SET in_input = in_input + 1 WHERE id = ?", key)
        if not self._run("SELECT 1 FROM failed WHERE id = ? AND digest = ?", key, digest).fetchone():
            self._run("UPDATE errors SET has_moved = TRUE WHERE id IN (SELECT id FROM failed WHERE digest = ?)", digest)
            self._run("DELETE FROM failed WHERE digest = ?", digest)

    def forget_errors(self, every_one: bool) -> int:
        """Forgets the error rows that are to be dropped, and returns how many ids they have.

        An error row is kept only if its id still names the one input row that failed, and nothing else in the output.
        If a row whose error is dropped is still in the input, the job runs it again.
        """
        is_unclear = "in_output != 1 OR in_input != 1 OR has_moved OR id IN (SELECT id FROM done)"
        return self._run(f"DELETE FROM errors WHERE ? OR {is_unclear}", every_one).rowcount

    def has_error(self, key: str) -> bool:
        return self._run("SELECT 1 FROM errors WHERE id = ?", key).fetchone() is not None

    def add_error_line(self, key: str, line: int) -> None:
        self._run("INSERT INTO error_lines VALUES (?, ?)", key, line)

    def take_error_line(self, key: str) -> int:
        """The lines of one id come back in the order in which they were added."""
        entry, line = self._run("SELECT min(rowid), line FROM error_lines WHERE id = ?", key).fetchone()
        self._run("DELETE FROM error_lines WHERE rowid = ?", entry)
        return line

    def sort(self, triples: Iterable[tuple[int, int, int]]) -> Iterator[tuple[int, int, int]]:
        for triple in triples:
            self._run("INSERT INTO sorting VALUES (?, ?, ?)", *triple)
        return self._run("SELECT * FROM sorting ORDER BY first, second, third")
