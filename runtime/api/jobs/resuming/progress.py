"""Which rows a job has seen, finished and failed. They are in a temporary database, so memory does not grow."""

import json
import sqlite3
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

from runtime.api.jobs.results import id_and_sample
from runtime.api.jobs.rows import Row

_TABLES = """
-- The line on which each id of the input first stands.
CREATE TABLE seen (id TEXT PRIMARY KEY, line INTEGER) WITHOUT ROWID;
-- What earlier runs left: finished samples, the digests of started and of failed rows, and the ids of error rows.
CREATE TABLE done (id TEXT, sample INTEGER, PRIMARY KEY (id, sample)) WITHOUT ROWID;
CREATE TABLE started (id TEXT PRIMARY KEY, digest TEXT) WITHOUT ROWID;
CREATE TABLE failed (id TEXT PRIMARY KEY, digest TEXT) WITHOUT ROWID;
CREATE INDEX failed_by_digest ON failed (digest);
-- `in_output` and `in_input` count the error rows and the input rows that have the id.
CREATE TABLE errors (id TEXT PRIMARY KEY, in_output INTEGER, in_input INTEGER, has_moved INTEGER) WITHOUT ROWID;
-- For putting the output in order: the input line of each error row, and where each row lies in the journal.
CREATE TABLE error_lines (id TEXT, line INTEGER);
CREATE INDEX error_lines_by_id ON error_lines (id);
CREATE TABLE places (line, sample, start, PRIMARY KEY (line, sample, start)) WITHOUT ROWID;
"""


class Progress:
    def __init__(self) -> None:
        self._database = sqlite3.connect("")
        self._database.executescript("PRAGMA journal_mode = OFF;" + _TABLES)

    def _run(self, statement: str, *values: object) -> sqlite3.Cursor:
        try:
            return self._database.execute(statement, values)
        except sqlite3.OperationalError as error:
            raise OSError(f"cannot keep track of ids in the temporary folder: {error}") from error

    def first_line_of(self, key: str, line: int) -> int:
        """The line on which this id first stood, which is `line` if the id is new."""
        self._run("INSERT OR IGNORE INTO seen VALUES (?, ?)", key, line)
        return self._run("SELECT line FROM seen WHERE id = ?", key).fetchone()[0]

    def finished_samples(self, key: str) -> set[int]:
        return {sample for (sample,) in self._run("SELECT sample FROM done WHERE id = ?", key)}

    def has_error(self, key: str) -> bool:
        """Whether an earlier run wrote an error row for this id, and that row is kept."""
        return self._run("SELECT 1 FROM errors WHERE id = ?", key).fetchone() is not None

    def add_error_line(self, row: Row) -> None:
        self._run("INSERT INTO error_lines VALUES (?, ?)", row.key, row.line)

    def recall(self, job_entries: Iterable[tuple[str, str, bool]], output_rows: Iterable[dict[str, Any]]) -> None:
        """Records what earlier runs did. Each job entry is an id, a digest and whether that row failed."""
        for key, digest, has_failed in job_entries:
            self._run(f"INSERT OR REPLACE INTO {'failed' if has_failed else 'started'} VALUES (?, ?)", key, digest)
        for key, sample in map(id_and_sample, output_rows):
            if sample is None:
                self._run("INSERT OR IGNORE INTO errors VALUES (?, 0, 0, FALSE)", key)
                self._run("UPDATE errors SET in_output = in_output + 1 WHERE id = ?", key)
            else:
                self._run("INSERT OR IGNORE INTO done VALUES (?, ?)", key, sample)
        # A row that started and gave only an error may be mended or removed, since no result depends on it.
        gave_an_error = "id IN (SELECT id FROM errors) OR (id, digest) IN (SELECT * FROM failed)"
        self._run(f"DELETE FROM started WHERE ({gave_an_error}) AND id NOT IN (SELECT id FROM done)")

    def check_input(self, rows: Iterable[Row]) -> None:
        """Refuses an input in which a row that an earlier run started has changed, or is gone."""
        for row in rows:
            self._match_with_errors(row.key, row.digest)
            if row.error:
                continue
            if self._run("SELECT 1 FROM started WHERE id = ? AND digest != ?", row.key, row.digest).fetchone():
                raise ValueError(
                    f"cannot resume: the row with id {row.key!r}, on {row.place}, has changed since the job began"
                )
            self._run("DELETE FROM started WHERE id = ?", row.key)
        if unmatched := self._run("SELECT id FROM started").fetchone():
            (key,) = unmatched
            raise ValueError(
                f"cannot resume: the row with id {key!r} has changed or left the input since the job began"
            )

    def _match_with_errors(self, key: str, digest: str) -> None:
        """Counts an input row against the error rows, and marks any error row whose input row now has another id.

        A row with no id of its own gets another when a row is added above it. Its digest shows that it has moved.
        """
        self._run("UPDATE errors SET in_input = in_input + 1 WHERE id = ?", key)
        if not self._run("SELECT 1 FROM failed WHERE id = ? AND digest = ?", key, digest).fetchone():
            self._run("UPDATE errors SET has_moved = TRUE WHERE id IN (SELECT id FROM failed WHERE digest = ?)", digest)
            self._run("DELETE FROM failed WHERE digest = ?", digest)

    def forget_errors(self, every_one: bool) -> bool:
        """Forgets the error rows whose input rows are to run again, and returns whether there are any.

        An error row is kept only if `check_input` found that its id still names the one input row that failed, and
        nothing else in the output has that id.
        """
        is_unclear = "in_output != 1 OR in_input != 1 OR has_moved OR id IN (SELECT id FROM done)"
        return self._run(f"DELETE FROM errors WHERE ? OR {is_unclear}", every_one).rowcount > 0

    def in_input_order(self, journal: BinaryIO) -> Iterator[bytes]:
        """The journal's lines, sorted by their input line and then by sample."""
        start = journal.seek(0)
        for text in journal:
            if text.strip():
                key, sample = id_and_sample(json.loads(text))
                line = self._take_error_line(key) if sample is None else self.first_line_of(key, 0)
                self._run("INSERT INTO places VALUES (?, ?, ?)", line, sample or 0, start)
            start += len(text)
        for (start,) in self._run("SELECT start FROM places ORDER BY line, sample, start"):
            journal.seek(start)
            yield journal.readline()

    def _take_error_line(self, key: str) -> int:
        """The input line of this id's next error row. Duplicates of one id have several, in the order of the input."""
        entry, line = self._run("SELECT min(rowid), line FROM error_lines WHERE id = ?", key).fetchone()
        self._run("DELETE FROM error_lines WHERE rowid = ?", entry)
        return line
