"""An input file of any format, as records."""

import gzip
import io
import os
import shutil
import sys
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from typing import BinaryIO, cast

from runtime.api.jobs.arrays import read_array
from runtime.api.jobs.columns import Columns
from runtime.api.jobs.reading import Record, read_lines
from runtime.api.jobs.tables import read_delimited, read_parquet

_GZIP, _PARQUET, _ZIP = b"\x1f\x8b", b"PAR1", b"PK\x03\x04"  # how each begins
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"
_DELIMITERS = {"csv": ",", "tsv": "\t"}


class InputFile:
    def __init__(self, path: str, rereadable: bool = False) -> None:
        """`-` is standard input. If it must be `rereadable`, a pipe is first copied to a temporary file."""
        self._suffix = path.lower().removesuffix(".gz").rpartition(".")[2]
        self._files = ExitStack()
        try:
            source = sys.stdin.fileno() if path == "-" else path
            self._file = self._files.enter_context(open(source, "rb", closefd=path != "-"))  # noqa: SIM115
        except OSError as error:
            raise ValueError(f"cannot read {path}: {error.strerror}") from error
        if not self._file.seekable() and (rereadable or self._file.peek().startswith(_PARQUET)):
            self._file = self._copy_of(self._file)
        self.is_rereadable = self._file.seekable()

    def _copy_of(self, pipe: io.BufferedReader) -> io.BufferedReader:
        copy = self._files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115 (the stack closes it)
        shutil.copyfileobj(pipe, copy)
        copy.flush()
        return cast(io.BufferedReader, copy)

    def _from_the_start(self) -> io.BufferedReader:
        if not self.is_rereadable:
            return self._file
        os.lseek(self._file.fileno(), 0, os.SEEK_SET)
        return open(self._file.fileno(), "rb", closefd=False)

    def records(self, columns: Columns) -> Iterator[Record]:
        """Raises ValueError at once if the file is not of its format at all. Each call ends the last one's reading."""
        records = self._records(columns)
        next(records)
        return cast(Iterator[Record], records)

    def _records(self, columns: Columns) -> Iterator[Record | None]:
        """None, once the file's start has been checked; then the records."""
        try:
            records = self._opened(columns)
            yield None
            yield from records
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise ValueError(f"the input's gzip is damaged or cut off: {error}") from error

    def _opened(self, columns: Columns) -> Iterator[Record]:
        """JSON Lines reads under any name but .txt, as the first release had it."""
        file = self._from_the_start()
        file = io.BufferedReader(gzip.GzipFile(fileobj=file)) if file.peek().startswith(_GZIP) else file
        start = file.peek()
        if start.startswith(_PARQUET) and self._suffix != "txt":
            return read_parquet(cast(BinaryIO, file), columns)
        if start.startswith(_ZIP):
            raise ValueError("the input is a zip archive or a workbook; unpack it, or save its sheet as CSV UTF-8")
        start = start.removeprefix(_BYTE_ORDER_MARK).lstrip()
        # Bad bytes survive as surrogates, so that they fail their own row and no other.
        text = io.TextIOWrapper(file, encoding="utf-8-sig", errors="surrogateescape")
        if self._suffix == "json" and start.startswith(b"["):
            return read_array(text)
        if self._suffix in _DELIMITERS and not start.startswith(b'{"'):
            return read_delimited(text, _DELIMITERS[self._suffix], columns)
        return read_lines(text, plain_text=self._suffix == "txt")

    def close(self) -> None:
        self._files.close()
