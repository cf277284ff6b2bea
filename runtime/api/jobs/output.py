"""Where a job's rows go.

Rows are appended to a journal in JSON Lines as they finish. An output in that format is its own journal. An output in
any other is made from `OUTPUT.journal` when the job ends, and is turned back into a journal if the job is resumed.
"""

import logging
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, suppress
from pathlib import Path
from typing import Any, BinaryIO

from runtime.api.jobs import journal
from runtime.api.jobs.job_file import JobFile, lock, refusing_damage
from runtime.api.jobs.ledger import Ledger
from runtime.api.jobs.ordering import in_input_order
from runtime.api.jobs.output_formats import JSON_LINES, check_format, format_named_by, read_rows, write_rows
from runtime.api.jobs.results import identify

logger = logging.getLogger(__name__)

_SYNC_SECONDS = 5


class Stream:
    """Output that cannot be resumed: standard output, a pipe or a device."""

    def __init__(self, fd: int, ordered: bool, format: str = JSON_LINES) -> None:
        """Rows that are to be ordered or converted wait in a temporary file, which has no name."""
        check_format(format)
        self._fd, self._ordered, self._format = os.dup(fd), ordered, format
        self._journal = tempfile.TemporaryFile() if ordered or format != JSON_LINES else None  # noqa: SIM115

    def begin(self, description: dict[str, Any], ledger: Ledger) -> None:
        pass

    def started(self, key: str, digest: str) -> None:
        pass

    def failed(self, key: str, digest: str) -> None:
        pass

    def write(self, rows: list[dict[str, Any]]) -> None:
        journal.append(self._journal.fileno() if self._journal else self._fd, rows)

    def finish(self, ledger: Ledger) -> None:
        if self._journal is None:
            return
        with open(self._fd, "wb", closefd=False) as file, tempfile.TemporaryFile() as in_order:
            if self._ordered:
                in_order.writelines(in_input_order(self._journal, ledger))
            write_rows(self._format, in_order if self._ordered else self._journal, file)

    def close(self) -> None:
        os.close(self._fd)
        if self._journal:
            self._journal.close()


class FileOutput:
    def __init__(self, path: Path, resume: bool, overwrite: bool, ordered: bool = False) -> None:
        """Takes the lock, and changes no row until `begin`."""
        self._name, self._ordered = path, ordered
        self._path = Path(os.path.realpath(path))
        self._partial = journal.beside(self._path, ".partial")
        self._separate_journal = journal.beside(self._path, ".journal")
        self._fd, self._synced = -1, time.monotonic()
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
            self.format: str = self.recorded.get("output format", format_named_by(path))
            check_format(self.format)
            on_failure.pop_all()
        self._journal = self._path if self.format == JSON_LINES else self._separate_journal

    @property
    def rows_path(self) -> Path:
        """Where the finished rows are now."""
        return self._journal if self._journal.exists() else self._path

    def _stored_rows(self, path: Path) -> Iterator[tuple[str, int | None, dict[str, Any]]]:
        """Each row of the journal or the output, after its id and its sample."""
        with path.open("rb") as file, refusing_damage(path):
            for row in read_rows(JSON_LINES if path == self._journal else self.format, file):
                yield *identify(row), row

    def recall(self, ledger: Ledger) -> None:
        """Tells the ledger what earlier runs started, finished and failed."""
        self._job_file.recall(ledger)
        for key, sample, _ in self._stored_rows(self.rows_path):
            if sample is None:
                ledger.mark_error(key)
            else:
                ledger.mark_done(key, sample)
        ledger.forget_starts_that_failed()

    def drop_errors(self, ledger: Ledger, every_one: bool) -> None:
        """Chooses the error rows that `begin` removes. The ledger must have seen the whole input."""
        self._drops_errors = ledger.forget_errors(every_one) > 0

    def begin(self, description: dict[str, Any], ledger: Ledger) -> None:
        if self.format != format_named_by(self._name):
            logger.warning("warning: despite its name, %s goes on in the format that it began in", self._name)
        self._partial.unlink(missing_ok=True)  # SIGKILL may have left it.
        if self.resuming:
            self._resume(ledger)
        else:
            self._start_afresh(description)

    def _open_journal(self) -> None:
        """The journal has a lock too, against a job that reaches it by a hard link."""
        fd = os.open(self._journal, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600 if self._path.exists() else 0o666)
        if self._fd >= 0:
            os.close(self._fd)
        self._fd = fd
        lock(fd, self._name)

    def _start_afresh(self, description: dict[str, Any]) -> None:
        self._open_journal()
        os.ftruncate(self._fd, 0)
        if self._journal == self._path:
            self._separate_journal.unlink(missing_ok=True)
        elif self._path.exists():  # The old output must not pass for this job's.
            journal.copy_permissions(self._path, self._fd)
            self._path.unlink()
        self._job_file.begin(description, permissions_of=self._journal)

    def _resume(self, ledger: Ledger) -> None:
        self._job_file.resume()
        source = self.rows_path
        if source == self._journal:
            self._open_journal()
            journal.drop_torn_line(self._journal)
        if source != self._journal or self._drops_errors:
            with self._replacing(self._journal) as file:
                for key, sample, row in self._stored_rows(source):
                    if sample is not None or ledger.has_error(key):
                        file.write(journal.line_of(row))
            self._open_journal()

    def _replacing(self, path: Path) -> AbstractContextManager[BinaryIO]:
        return journal.replacing(
            path, self._partial, permissions_of=self._path if self._path.exists() else self._journal
        )

    def started(self, key: str, digest: str) -> None:
        self._job_file.started(key, digest)

    def failed(self, key: str, digest: str) -> None:
        self._job_file.failed(key, digest)

    def write(self, rows: list[dict[str, Any]]) -> None:
        size = os.lseek(self._fd, 0, os.SEEK_END)
        try:
            journal.append(self._fd, rows)
        except BaseException:  # A full disk or a signal must leave whole rows only.
            os.ftruncate(self._fd, size)
            raise
        if time.monotonic() - self._synced > _SYNC_SECONDS:  # The machine itself may fail.
            self._sync()
            self._check_not_replaced()

    def _sync(self) -> None:
        self._job_file.sync()
        os.fsync(self._fd)
        self._synced = time.monotonic()

    def _check_not_replaced(self) -> None:
        if not (self._journal.exists() and os.path.samestat(self._journal.stat(), os.fstat(self._fd))):
            raise OSError(f"{self._journal} was removed or replaced while the job wrote it")

    def finish(self, ledger: Ledger) -> None:
        self._check_not_replaced()
        if self._ordered:
            with self._journal.open("rb") as rows, self._replacing(self._journal) as file:
                file.writelines(in_input_order(rows, ledger))
        if self._journal != self._path:
            with self._journal.open("rb") as rows, self._replacing(self._path) as file:
                write_rows(self.format, rows, file)
            self._journal.unlink()

    def close(self) -> None:
        if self._fd >= 0:
            with suppress(OSError):
                self._sync()
            os.close(self._fd)
        self._job_file.close()


Output = Stream | FileOutput
