"""A job's output file, and the job file beside it that makes resuming safe.

The job file is JSON Lines: what the job is, then [id, digest] for each input row as it starts.
"""

import fcntl
import json
import logging
import os
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from runtime.api.jobs.ledger import Ledger
from runtime.api.jobs.ordering import in_input_order
from runtime.api.jobs.results import identify
from runtime.stored import Format, check_types

logger = logging.getLogger(__name__)

_FORMAT = Format("outrider-job", version=2)
_SYNC_SECONDS = 5
_WHEN_NOT_RECORDED: dict[str, Any] = {  # by a release that had no other
    "quantization": None, "kv_cache_dtype": "auto", "detokenize": True, "logit_bias": None, "allowed_token_ids": None,
    "bad_words": [], "structured_outputs": None, "prompt_template": None,
}  # fmt: skip
_OTHER_FORMATS = (
    ".gz", ".bz2", ".xz", ".zst", ".zip", ".parquet", ".arrow", ".feather", ".csv", ".tsv", ".xlsx", ".json", ".yaml",
    ".pkl", ".db", ".sqlite", ".gzip", ".zstd", ".lz4", ".tar", ".tgz", ".pq", ".avro", ".orc", ".npy", ".pt", ".xml",
)  # fmt: skip
# JSON allows these raw, but many readers take them for line ends.
_LINE_BREAKS = {0x85: "\\u0085", 0x2028: "\\u2028", 0x2029: "\\u2029"}


def _write_lines(fd: int, values: list[Any]) -> None:
    text = "".join(json.dumps(value, ensure_ascii=False) + "\n" for value in values)
    data = memoryview((text if text.isascii() else text.translate(_LINE_BREAKS)).encode())
    while data:
        data = data[os.write(fd, data) :]


def _whole_lines(path: Path) -> Iterator[bytes]:
    """All but a last line that a kill tore."""
    with path.open("rb") as file:
        yield from (line for line in file if line.endswith(b"\n"))


def _drop_torn_line(path: Path) -> None:
    os.truncate(path, sum(map(len, _whole_lines(path))))


class Stream:
    """Output that cannot be resumed: standard output, a pipe or a device."""

    def __init__(self, fd: int, ordered: bool = False) -> None:
        """If it is to be `ordered`, the rows wait in a temporary file."""
        self._final_fd, self._waiting = fd, tempfile.TemporaryFile() if ordered else None  # noqa: SIM115
        self._fd = self._waiting.fileno() if self._waiting else fd

    def begin(self, job: dict[str, Any]) -> None:
        pass

    def started(self, key: str, digest: str) -> None:
        pass

    def write(self, rows: list[dict[str, Any]]) -> None:
        _write_lines(self._fd, rows)

    def put_in_order(self, ledger: Ledger) -> None:
        assert self._waiting is not None
        with open(self._final_fd, "wb", closefd=False) as file:
            file.writelines(in_input_order(self._waiting, ledger))

    def close(self) -> None:
        if self._waiting:
            self._waiting.close()


class JobFile(Stream):
    def __init__(self, path: Path, resume: bool, overwrite: bool) -> None:
        """Takes the lock, and changes nothing else until `begin`."""
        self._path = path
        self._job_path = path.with_name(path.name + ".job")
        self._fd = -1
        try:
            self._job_fd = os.open(self._job_path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666)
        except OSError as error:
            raise ValueError(f"cannot write {path}: {error.strerror}") from error
        try:
            fcntl.flock(self._job_fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(f"another job is writing {path}") from None
        self.resuming = resume and path.exists() and path.stat().st_size > 0
        self.recorded: dict[str, Any] = {}  # what the job was, if it is being resumed
        self._retry_errors, self._synced = False, time.monotonic()
        if path.exists() and not (resume or overwrite):
            self.close()
            raise ValueError(f"{path} exists; pass --resume to finish it, or --overwrite to start again")

    def recall(self, ledger: Ledger, retry_errors: bool) -> None:
        """Tells the ledger what earlier runs started and finished."""
        self._retry_errors, lines = retry_errors, _whole_lines(self._job_path)
        where = self._job_path
        try:
            if not (header := next(lines, None)):
                raise ValueError(
                    f"cannot resume {self._path}: {self._job_path}, which says what the job was, is missing"
                )
            fields = _FORMAT.fields(json.loads(header), self._job_path)
            check_types(fields, {"job": dict[str, Any]}, self._job_path, required=True)
            check_types(fields["job"], {"model weights": str}, self._job_path, required=True)
            self.recorded = fields["job"]
            for line in lines:
                started = json.loads(line)
                check_types({"a started row": started}, {"a started row": list[str]}, self._job_path)
                ledger.mark_started(*started)
            for number, line in enumerate(_whole_lines(self._path), 1):
                where = Path(f"{self._path}, line {number},")
                key, sample = identify(json.loads(line)) if line.strip() else ("", -1)
                if sample >= 0 or not retry_errors:
                    ledger.mark_done(key, sample)
        except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise ValueError(f"cannot resume: {where} is not as a job wrote it") from error

    def check(self, job: dict[str, Any]) -> None:
        recorded = self.recorded and _WHEN_NOT_RECORDED | self.recorded
        for name, value in json.loads(json.dumps(job)).items():
            if recorded.get(name, value) != value:
                was = f"{name} {recorded[name]!r:.200}, not {value!r:.200}"
                raise ValueError(f"cannot resume {self._path}: it was started with {was}; --overwrite starts again")

    def begin(self, job: dict[str, Any]) -> None:
        if self._path.suffix.lower() in _OTHER_FORMATS:
            logger.warning("warning: despite its name, %s is written as plain JSON Lines", self._path)
        if self.resuming:
            _drop_torn_line(self._job_path)
            if self._retry_errors:
                self._drop_errors()
            else:
                _drop_torn_line(self._path)
        self._fd = os.open(
            self._path, os.O_WRONLY | os.O_CREAT | os.O_APPEND | (0 if self.resuming else os.O_TRUNC), 0o666
        )
        if not self.resuming:
            os.ftruncate(self._job_fd, 0)
            _write_lines(self._job_fd, [_FORMAT.stamp({"job": job})])
            os.fsync(self._job_fd)

    def _drop_errors(self) -> None:
        def succeeded(line: bytes) -> bool:
            _, sample = identify(json.loads(line))
            return sample >= 0

        self._rewrite(line for line in _whole_lines(self._path) if line.strip() and succeeded(line))

    def put_in_order(self, ledger: Ledger) -> None:
        with self._path.open("rb") as file:
            self._rewrite(in_input_order(file, ledger))

    def _rewrite(self, lines: Iterable[bytes]) -> None:
        """A kill leaves the old output or the new."""
        target = self._path.resolve()
        partial = target.with_name(target.name + ".partial")
        with partial.open("wb") as file:
            file.writelines(lines)
            file.flush()
            os.fchmod(file.fileno(), target.stat().st_mode)
            os.fsync(file.fileno())
        os.replace(partial, target)

    def started(self, key: str, digest: str) -> None:
        _write_lines(self._job_fd, [[key, digest]])

    def write(self, rows: list[dict[str, Any]]) -> None:
        size = os.lseek(self._fd, 0, os.SEEK_END)
        try:
            super().write(rows)
        except BaseException:  # a full disk, or a signal: leave whole rows only
            os.ftruncate(self._fd, size)
            raise
        if time.monotonic() - self._synced > _SYNC_SECONDS:  # the machine itself may go
            self._sync()

    def _sync(self) -> None:
        os.fsync(self._job_fd)
        os.fsync(self._fd)
        self._synced = time.monotonic()

    def close(self) -> None:
        if self._fd >= 0:
            with suppress(OSError):
                self._sync()
            os.close(self._fd)
        elif not os.fstat(self._job_fd).st_size:
            self._job_path.unlink(missing_ok=True)
        os.close(self._job_fd)
