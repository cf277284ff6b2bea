"""Opens a job's input, tells its format, and hands it to that format's reader."""

import gzip
import io
import itertools
import os
import shutil
import sys
import tempfile
import zlib
from collections.abc import Iterator
from typing import Any, BinaryIO, TextIO, cast

from runtime.api.jobs.columns import Columns
from runtime.api.jobs.input.delimited import read_delimited
from runtime.api.jobs.input.parquet import read_parquet
from runtime.api.jobs.input.records import Record, read_array, read_lines
from runtime.api.jobs.settings import Rules, rules_for

_GZIP, _PARQUET, _ZIP = b"\x1f\x8b", b"PAR1", b"PK\x03\x04"  # The bytes with which each format begins.
_OTHER_COMPRESSION = {b"\x28\xb5\x2f\xfd": "zstd", b"\xfd7zXZ\0": "xz", b"\x04\x22\x4d\x18": "lz4"}
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"
_DELIMITERS = {"csv": ",", "tsv": "\t"}
_MOST_COLUMNS_NOTED = 100


def _version_of(fd: int) -> tuple[int, int]:
    status = os.fstat(fd)
    return status.st_size, status.st_mtime_ns


class _UnchangedFile(io.FileIO):
    """Reads an open file from its start, and fails as soon as anything has written to it since `version`."""

    def __init__(self, fd: int, version: tuple[int, int]) -> None:
        super().__init__(fd, closefd=False)
        self._version = version
        self.seek(0)

    def readinto(self, buffer: Any) -> int:
        count = super().readinto(buffer)
        if _version_of(self.fileno()) != self._version:
            raise ValueError("the input changed while it was being read")
        return count


def _as_text(file: io.BufferedReader) -> TextIO:
    """The file as text. Bad bytes survive as surrogates, so that they fail their own row and no other."""
    return io.TextIOWrapper(file, encoding="utf-8-sig", errors="surrogateescape")


class InputFile:
    def __init__(self, path: str, rereadable: bool = False) -> None:
        """`-` is standard input. A pipe that holds a table, or must be `rereadable`, is copied to a temporary file."""
        self._is_named_gzip = path.lower().endswith(".gz")
        self._suffix = path.lower().removesuffix(".gz").rpartition(".")[2]
        try:
            source = sys.stdin.fileno() if path == "-" else path
            self._file = open(source, "rb", closefd=path != "-")  # noqa: SIM115
        except OSError as error:
            raise ValueError(f"cannot read {path}: {error.strerror}") from error
        needs_seeking = rereadable or self._suffix in _DELIMITERS
        if not self._file.seekable() and (needs_seeking or self._file.peek().startswith(_PARQUET)):
            with self._file as pipe:
                self._file = cast(io.BufferedReader, tempfile.TemporaryFile())  # noqa: SIM115
                shutil.copyfileobj(pipe, self._file)
            self._file.flush()
        self.is_rereadable = self._file.seekable()
        self._version = _version_of(self._file.fileno())

    def _from_the_start(self) -> io.BufferedReader:
        """The file's bytes, unpacked if they are gzip. All readers share one position, so only the newest is usable."""
        file = self._file
        if self.is_rereadable:
            file = io.BufferedReader(_UnchangedFile(file.fileno(), self._version))
        start = file.peek()[: len(_GZIP)]
        if not start and self._is_named_gzip:
            raise EOFError("it is empty")
        is_gzip = start in (_GZIP, _GZIP[:1])  # A file may be cut within its first two bytes.
        return io.BufferedReader(gzip.GzipFile(fileobj=file)) if is_gzip else file

    def count_rows(self, columns: Columns, rules: Rules, shard: tuple[int, int]) -> int:
        """Counts a shard's rows, and refuses a damaged file, or one in which no row has the prompt's columns."""
        index, shards = shard
        rows = 0
        has_columns = False
        found: dict[str, None] = {}  # The keys are the columns that the rows have, in order.
        for record in self.records(columns, rules):
            rows += record.number % shards == index
            has_columns = has_columns or columns.are_among(record.fields)
            if not has_columns and len(found) < _MOST_COLUMNS_NOTED:
                found |= dict.fromkeys(record.fields)
        if found and not (has_columns or columns.are_among(found)):
            raise columns.missing_from(found)
        return rows

    def records(self, columns: Columns, rules: Rules | None = None) -> Iterator[Record]:
        """The records from the start. The first is read at once, so a file of the wrong kind is refused here."""
        records = self._records(columns, rules or rules_for(columns))
        first = list(itertools.islice(records, 1))
        return itertools.chain(first, records)

    def _records(self, columns: Columns, rules: Rules) -> Iterator[Record]:
        try:
            yield from self._reader(columns, rules)
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise ValueError(f"the input's gzip is damaged or cut off: {error}") from error

    def _reader(self, columns: Columns, rules: Rules) -> Iterator[Record]:
        """Chooses the reader by content before name: JSON Lines and Parquet are read under any name but .txt."""
        file = self._from_the_start()
        start = file.peek()
        is_cut_parquet = self._suffix == "parquet" and _PARQUET.startswith(start)
        if (start.startswith(_PARQUET) and self._suffix != "txt") or is_cut_parquet:
            return read_parquet(cast(BinaryIO, file), columns, rules.keeps_artefacts)
        if start.startswith(_ZIP):
            raise ValueError("the input is a zip archive or a workbook; unpack it, or save its sheet as CSV UTF-8")
        for magic, name in _OTHER_COMPRESSION.items():
            if start.startswith(magic):
                raise ValueError(f"the input is compressed with {name}; unpack it, or compress it with gzip")
        start = start.removeprefix(_BYTE_ORDER_MARK).lstrip()
        if self._suffix == "json" and start.startswith(b"["):
            return read_array(_as_text(file))
        if self._suffix in _DELIMITERS and not start.startswith(b'{"'):
            return read_delimited(lambda: _as_text(self._from_the_start()), _DELIMITERS[self._suffix], columns, rules)
        return read_lines(_as_text(file), plain_text=self._suffix == "txt")

    def close(self) -> None:
        self._file.close()
