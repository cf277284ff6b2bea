"""Where a job's rows go.

Rows are appended to a journal in JSON Lines as they finish. An output in that format is its own journal. An output in
any other is made from `OUTPUT.journal` when the job ends, and is turned back into a journal if the job is resumed.
"""

import logging
import os
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from runtime.api.jobs.output import journal
from runtime.api.jobs.output.formats import JSON_LINES, check_format, format_named_by, read_rows, write_rows
from runtime.api.jobs.results import id_and_sample
from runtime.api.jobs.resuming.description import Description
from runtime.api.jobs.resuming.job_file import JobFile, lock, refusing_damage
from runtime.api.jobs.resuming.progress import Progress
from runtime.api.jobs.rows import Row

logger = logging.getLogger(__name__)

_SYNC_SECONDS = 5


class Stream:
    """Output that cannot be resumed: standard output, a pipe or a device."""

    def __init__(self, fd: int, ordered: bool, format: str = JSON_LINES) -> None:
        """Rows that are to be ordered or converted wait in a temporary file, which has no name."""
        check_format(format)
        self.progress = Progress()
        self._fd = os.dup(fd)
        self._ordered = ordered
        self._format = format
        self._journal = tempfile.TemporaryFile() if ordered or format != JSON_LINES else None  # noqa: SIM115

    def record(self, row: Row) -> None:
        """A stream has no job file in which to record a row."""

    def write(self, rows: list[dict[str, Any]]) -> None:
        journal.append(self._journal.fileno() if self._journal else self._fd, rows)

    def finish(self) -> None:
        if self._journal is None:
            return
        with open(self._fd, "wb", closefd=False) as file, tempfile.TemporaryFile() as in_order:
            if self._ordered:
                in_order.writelines(self.progress.in_input_order(self._journal))
            write_rows(self._format, in_order if self._ordered else self._journal, file)

    def close(self) -> None:
        os.close(self._fd)
        if self._journal:
            self._journal.close()


class FileOutput:
    def __init__(self, path: Path, resume: bool, overwrite: bool, ordered: bool = False) -> None:
        """Takes the job's lock. No row changes until `begin`."""
        self._ordered = ordered
        self._name = path  # Messages use the path as it was given, with its links unresolved.
        self._path = Path(os.path.realpath(path))
        self._partial = Path(f"{self._path}.partial")
        self._separate_journal = Path(f"{self._path}.journal")
        self._fd = -1  # `begin` opens the journal.
        self._synced = time.monotonic()
        self.progress = Progress()
        self._drops_errors = False
        with ExitStack() as on_failure:
            self._job_file = on_failure.enter_context(closing(JobFile(path)))
            existing = [each for each in (path, self._separate_journal) if each.exists()]
            if existing and not (resume or overwrite):
                raise ValueError(f"{existing[0]} exists; pass --resume to finish it, or --overwrite to start again")
            if path.exists() and not os.access(path, os.W_OK):
                raise ValueError(f"cannot write {path}: it is read-only")
            self.resuming = resume and any(each.stat().st_size for each in existing)
            self.recorded = self._job_file.description() if self.resuming else {}
            self._format: str = self.recorded.get("output format", format_named_by(path))
            check_format(self._format)
            on_failure.pop_all()
        self._journal = self._path if self._format == JSON_LINES else self._separate_journal

    @property
    def rows_path(self) -> Path:
        """Where the finished rows are now."""
        return self._journal if self._journal.exists() else self._path

    def _stored_rows(self, path: Path) -> Iterator[dict[str, Any]]:
        """Each row of the journal or of the output."""
        with path.open("rb") as file, refusing_damage(path):
            for row in read_rows(JSON_LINES if path == self._journal else self._format, file):
                id_and_sample(row)  # A row with no id counts as damage too.
                yield row

    def recall(self, input_rows: Iterable[Row], retry_errors: bool) -> None:
        """Reads what earlier runs did, checks the input against it, and chooses the error rows that `begin` drops."""
        self.progress.recall(self._job_file.entries(), self._stored_rows(self.rows_path))
        self.progress.check_input(input_rows)
        self._drops_errors = self.progress.forget_errors(every_one=retry_errors)

    def begin(self, description: Description) -> None:
        if self._format != format_named_by(self._name):
            logger.warning("warning: despite its name, %s goes on in the format that it began in", self._name)
        self._partial.unlink(missing_ok=True)  # A job that was killed may have left this file.
        if self.resuming:
            self._resume()
        else:
            self._start_afresh(description | {"output format": self._format})

    def _open_journal(self) -> None:
        """Opens the journal and locks it too, since another job may reach the same output by a hard link."""
        mode = 0o600 if self._path.exists() else 0o666  # A new journal is private until it has the output's mode.
        fd = os.open(self._journal, os.O_WRONLY | os.O_CREAT | os.O_APPEND, mode)
        if self._fd >= 0:
            os.close(self._fd)
        self._fd = fd
        lock(fd, self._name)

    def _start_afresh(self, description: Description) -> None:
        self._open_journal()
        os.ftruncate(self._fd, 0)
        if self._journal == self._path:
            self._separate_journal.unlink(missing_ok=True)
        elif self._path.exists():  # The old output must not pass for this job's.
            journal.copy_permissions(self._path, self._fd)
            self._path.unlink()
        self._job_file.begin(description, permissions_of=self._journal)

    def _resume(self) -> None:
        """Opens a journal that has the earlier runs' rows, less the error rows whose input rows run again."""
        journal.drop_torn_line(self._job_file.path)
        source = self.rows_path
        if source == self._journal:
            self._open_journal()
            journal.drop_torn_line(self._journal)
        if source != self._journal or self._drops_errors:
            with self._replacing(self._journal) as file:
                for row in self._stored_rows(source):
                    key, sample = id_and_sample(row)
                    if sample is not None or self.progress.has_error(key):
                        file.write(journal.line_of(row))
            self._open_journal()

    @contextmanager
    def _replacing(self, path: Path) -> Iterator[BinaryIO]:
        """Gives `OUTPUT.partial`, which takes the place of `path` once it is whole, and is removed otherwise."""
        try:
            with open(os.open(self._partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                yield file
                file.flush()
                journal.copy_permissions(self._path if self._path.exists() else self._journal, file.fileno())
                os.fsync(file.fileno())
            self._partial.replace(path)
        finally:
            self._partial.unlink(missing_ok=True)

    def record(self, row: Row) -> None:
        """Records in the job file that an input row has started, or has failed if it has an error."""
        self._job_file.add_entry(row.key, row.digest, has_failed=bool(row.error))

    def write(self, rows: list[dict[str, Any]]) -> None:
        size = os.lseek(self._fd, 0, os.SEEK_END)
        try:
            journal.append(self._fd, rows)
        except BaseException:  # A full disk or a signal must leave whole rows only.
            os.ftruncate(self._fd, size)
            raise
        if time.monotonic() - self._synced > _SYNC_SECONDS:  # Syncing keeps the rows if the machine itself fails.
            self._sync()
            self._check_not_replaced()

    def _sync(self) -> None:
        self._job_file.sync()
        os.fsync(self._fd)
        self._synced = time.monotonic()

    def _check_not_replaced(self) -> None:
        if not (self._journal.exists() and os.path.samestat(self._journal.stat(), os.fstat(self._fd))):
            raise OSError(f"{self._journal} was removed or replaced while the job wrote it")

    def finish(self) -> None:
        self._check_not_replaced()
        if self._ordered:
            with self._journal.open("rb") as rows, self._replacing(self._journal) as file:
                file.writelines(self.progress.in_input_order(rows))
        if self._journal != self._path:
            with self._journal.open("rb") as rows, self._replacing(self._path) as file:
                write_rows(self._format, rows, file)
            self._journal.unlink()

    def close(self) -> None:
        if self._fd >= 0:
            with suppress(OSError):
                self._sync()
            os.close(self._fd)
        self._job_file.close()


Output = Stream | FileOutput
