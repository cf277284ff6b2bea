"""The formats of a job's output. Each is written from a journal, and can be read back into one."""

import csv
import gzip
import io
import json
import re
import shutil
import sys
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, cast

from runtime.api.jobs.input.parquet import import_pyarrow
from runtime.api.jobs.output import journal
from runtime.api.text.json_values import Json

JSON_LINES = "jsonl"
_OTHER_SPELLINGS = {"gzip": "gz", "pq": "parquet"}
# An output with one of these suffixes is refused, since JSON Lines under that name would mislead.
_NOT_WRITTEN = (
    "bz2", "xz", "zst", "zstd", "lz4", "zip", "tar", "tgz", "arrow", "feather", "avro", "orc", "xlsx", "xls", "ods",
    "yaml", "yml", "xml", "pkl", "pickle", "db", "sqlite", "npy", "npz", "pt", "h5",
)  # fmt: skip

# Every table has these columns, so that shards agree. Any other field of a row gets a column after them.
_COLUMNS = (
    "id", "index", "text", "token_ids", "finish_reason", "prompt_tokens", "reasoning", "tool_calls", "logprobs",
    "prompt_logprobs", "metadata", "error",
)  # fmt: skip
_ID_COLUMNS = ("id", "custom_id")
_TEXT_COLUMNS = (*_ID_COLUMNS, "text", "finish_reason", "reasoning", "error")
_ROW_GROUP_BYTES = 2**23
# A spreadsheet takes a cell that matches for a formula, so such a cell gets an apostrophe in front. A cell that already
# has apostrophes there gets one more, so that taking one off always gives the text back.
_FORMULA = re.compile(r"'*(?:[\t\r]|\s*[-+=@\uff0b\uff0d\uff1d\uff20])")
_NEGATIVE_NUMBER = re.compile(r"-[0-9]+(?:\.[0-9]+)?")

Writer = Callable[[BinaryIO, BinaryIO], None]  # A writer reads a journal, and writes a file.
Reader = Callable[[BinaryIO], Iterator[Json]]


def _columns_of(rows: BinaryIO) -> list[str]:
    columns = dict.fromkeys(_COLUMNS)
    for row in journal.values_in(rows):
        columns |= dict.fromkeys(row)
    return list(columns)


def _text_cell(row: Json, name: str) -> str | None:
    """The cell for one field of a row. Text and ids stay as they are, and any other value becomes JSON."""
    value = row.get(name)
    if name not in row or (value is None and name in _TEXT_COLUMNS):
        return None
    return value if isinstance(value, str) and name in _TEXT_COLUMNS else json.dumps(value, ensure_ascii=False)


def _row_of(cells: Json) -> Json:
    """The row that a table's cells were made from. A cell that Parquet has typed is its own value."""
    row = {
        name: json.loads(cell) if isinstance(cell, str) and name not in _TEXT_COLUMNS else cell
        for name, cell in cells.items()
        if cell is not None
    }
    if "response" not in row:  # Only a row in OpenAI's batch format has a custom_id.
        row.pop("custom_id", None)
    return row


def _escape_formula(cell: str) -> str:
    return "'" + cell if _FORMULA.match(cell) and not _NEGATIVE_NUMBER.fullmatch(cell) else cell


def _unescape_formula(cell: str) -> str:
    return cell.removeprefix("'") if _FORMULA.match(cell) else cell


def _write_delimited(delimiter: str, rows: BinaryIO, file: BinaryIO) -> None:
    columns = _columns_of(rows)
    text = io.TextIOWrapper(file, encoding="utf-8", newline="")
    table = csv.writer(text, delimiter=delimiter)
    table.writerow(columns)
    for row in journal.values_in(rows):
        table.writerow([_escape_formula(_text_cell(row, name) or "") for name in columns])
    text.detach()


def _read_delimited(delimiter: str, file: BinaryIO) -> Iterator[Json]:
    csv.field_size_limit(sys.maxsize)
    table = csv.reader(io.TextIOWrapper(file, encoding="utf-8-sig", newline=""), delimiter=delimiter, strict=True)
    columns = next(table, [])
    for cells in table:
        named = zip(columns, map(_unescape_formula, cells), strict=True)
        yield _row_of({name: cell for name, cell in named if cell or name in _ID_COLUMNS})


def _parquet_schema(rows: BinaryIO) -> Any:
    """The columns' types. A column of ids holds integers if every id is an integer that fits, and otherwise text."""
    pyarrow = import_pyarrow()
    integer = pyarrow.int64()
    types = {
        "index": integer,
        "token_ids": pyarrow.list_(integer),
        "prompt_tokens": integer,
        "emulated": pyarrow.bool_(),
    }
    for name in _ID_COLUMNS:
        ids = (row[name] for row in journal.values_in(rows) if name in row)
        if all(type(each) is int and abs(each) < 2**63 for each in ids):
            types[name] = integer
    return pyarrow.schema([(name, types.get(name, pyarrow.string())) for name in _columns_of(rows)])


def _write_parquet(rows: BinaryIO, file: BinaryIO) -> None:
    pyarrow = import_pyarrow()
    schema = _parquet_schema(rows)
    text_columns = [column.name for column in schema if column.type == pyarrow.string()]
    rows.seek(0)
    with pyarrow.parquet.ParquetWriter(file, schema) as writer:
        while lines := rows.readlines(_ROW_GROUP_BYTES):
            group = (json.loads(line) for line in lines if line.strip())
            cells = [row | {name: _text_cell(row, name) for name in text_columns} for row in group]
            writer.write_table(pyarrow.Table.from_pylist(cells, schema))


def _read_parquet(file: BinaryIO) -> Iterator[Json]:
    table = import_pyarrow().parquet.ParquetFile(file)
    for group in range(table.num_row_groups):
        yield from map(_row_of, table.read_row_group(group, use_threads=False).to_pylist())


def _write_array(rows: BinaryIO, file: BinaryIO) -> None:
    """Each row has a line, so that the array can be read back a row at a time."""
    file.write(b"[")
    for number, row in enumerate(journal.values_in(rows)):
        file.write((b",\n" if number else b"\n") + journal.line_of(row).rstrip())
    file.write(b"\n]\n")


def _read_array(file: BinaryIO) -> Iterator[Json]:
    return (json.loads(line.rstrip(b",\n")) for line in file if line not in (b"[\n", b"]\n"))


def _write_lines(rows: BinaryIO, file: BinaryIO) -> None:
    rows.seek(0)
    shutil.copyfileobj(rows, file)


_CODECS: dict[str, tuple[Writer, Reader]] = {
    JSON_LINES: (_write_lines, journal.values_in),
    "json": (_write_array, _read_array),
    "csv": (partial(_write_delimited, ","), partial(_read_delimited, ",")),
    "tsv": (partial(_write_delimited, "\t"), partial(_read_delimited, "\t")),
    "parquet": (_write_parquet, _read_parquet),
}


def format_named_by(path: Path) -> str:
    """The format that a file's name says, such as `csv` or `jsonl.gz`. A name that says none means JSON Lines."""
    suffixes = [_OTHER_SPELLINGS.get(suffix, suffix) for suffix in path.name.lower().split(".")[1:]]
    is_gzip = suffixes[-1:] == ["gz"]
    if is_gzip:
        suffixes.pop()
    format = suffixes[-1] if suffixes and suffixes[-1] in (*_CODECS, *_NOT_WRITTEN) else JSON_LINES
    return f"{format}.gz" if is_gzip else format


def check_format(format: str) -> None:
    if format.removesuffix(".gz") not in _CODECS or format == "parquet.gz":
        raise ValueError(
            f"cannot write .{format}; name the output .parquet, or .jsonl, .json, .csv or .tsv with or without .gz"
        )
    if format == "parquet":
        import_pyarrow()


def write_rows(format: str, rows: BinaryIO, file: BinaryIO) -> None:
    """Writes the journal `rows` to `file`."""
    write, _ = _CODECS[format.removesuffix(".gz")]
    if format.endswith(".gz"):
        with gzip.GzipFile("", "wb", fileobj=file, mtime=0) as compressed:
            write(rows, cast(BinaryIO, compressed))
    else:
        write(rows, file)


def read_rows(format: str, file: BinaryIO) -> Iterator[Json]:
    """The rows that `write_rows` wrote to `file`. Raises ValueError if the file is damaged."""
    _, read = _CODECS[format.removesuffix(".gz")]
    try:
        yield from read(cast(BinaryIO, gzip.GzipFile(fileobj=file)) if format.endswith(".gz") else file)
    except (csv.Error, EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(str(error)) from error
