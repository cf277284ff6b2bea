"""Inputs with columns: CSV, TSV and Parquet."""

import csv
import itertools
import json
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

from runtime.api.jobs.columns import Columns
from runtime.api.jobs.reading import MAX_LINE_CHARACTERS, NOT_TEXT, Record
from runtime.api.jobs.rows import SAMPLING_FIELDS, is_writable
from runtime.engine.params import PROMPT_FIELDS, shown
from runtime.errors import first_line

_DELIMITERS = ",;\t"
_KNOWN_NAMES = {"id", *PROMPT_FIELDS, *SAMPLING_FIELDS}
_PARQUET_ROWS, _PARQUET_BUFFER_BYTES = 256, 2**20  # that are read at a time


def _rows(lines: Iterable[str], delimiter: str, first_line_number: int = 1) -> Iterator[tuple[int, list[str]]]:
    """Each that is not empty, with the line where it starts. Where one ends is not known past a stray quote."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    reader = csv.reader(lines, delimiter=delimiter, strict=True)
    line = first_line_number
    try:
        for cells in reader:
            if not is_writable(cells):
                raise ValueError(f"the row at line {line} is not UTF-8; a spreadsheet calls that format CSV UTF-8")
            if any(cell.strip() for cell in cells):
                yield line, cells
            line = first_line_number + reader.line_num
    except csv.Error as error:
        advice = 'a cell that begins with a quote must end with one, and have any others doubled, as in "say ""hi"""'
        raise ValueError(f"the row at line {line} cannot be read: {error}; {advice}") from None


def _names_of(cells: list[str], columns: Columns) -> list[str]:
    """A header that says `Prompt` has capitals for their look, so its other known names lose theirs too."""
    names = [cell.strip() for cell in cells]
    if columns.template is not None or columns.are_among(names):
        return names
    return [name.lower() if name.lower() in _KNOWN_NAMES else name for name in names]


def _is_before_the_header(text: str) -> bool:
    """An empty row, or the `sep=;` that tells Excel the delimiter."""
    return text.strip().strip(_DELIMITERS + '" ') in ("", "sep=")


def _delimiter_of(header: str, usual: str, columns: Columns) -> str:
    """Spreadsheets in many countries write semicolons. It is the one that gives the header the columns needed."""
    tried = []
    for delimiter in (usual, *_DELIMITERS):
        (cells,) = csv.reader([header], delimiter=delimiter, skipinitialspace=delimiter != "\t")
        if columns.are_among(_names_of(cells, columns)):
            return delimiter
        tried.append([cell.strip() for cell in cells])
    raise columns.missing_from(max(tried, key=len))


def read_delimited(lines: Iterable[str], usual_delimiter: str, columns: Columns) -> Iterator[Record]:
    numbered = enumerate(lines, 1)
    line, header = next(((line, text) for line, text in numbered if not _is_before_the_header(text)), (0, ""))
    if not header:
        return iter(())
    if "\0" in header:
        raise ValueError(NOT_TEXT)
    if len(header) > csv.field_size_limit():
        raise ValueError(f"the header, on line {line}, has {len(header):,} characters")
    from_the_header = itertools.chain([header], (text for _, text in numbered))
    rows = _rows(from_the_header, _delimiter_of(header, usual_delimiter, columns), line)
    _, header_cells = next(rows)
    names = _names_of(header_cells, columns)
    for name, count in Counter(filter(None, names)).items():
        if count > 1:
            raise ValueError(f"the input has {count} columns called {shown(name)}")
    return (_table_record(number, line, names, cells) for number, (line, cells) in enumerate(rows))


def _table_record(number: int, line: int, names: list[str], cells: list[str]) -> Record:
    """Too few or too many cells mean that some text was cut in two. Spreadsheets may add empty columns."""
    last_named = max(place for place, name in enumerate(names, 1) if name)
    has_too_many = any(cell.strip() for cell in cells[len(names) :])
    if len(cells) < last_named or has_too_many:
        advice = "text with the delimiter or a line break in it needs quotes"
        return Record(number, line, problem=f"the row has {len(cells)} cell(s), and the header {len(names)}; {advice}")
    fields = {}
    for place, (name, cell) in enumerate(zip(names, cells, strict=False), 1):
        if name or cell:
            fields[name or f"column {place}"] = cell
    return Record(number, line, fields, has_only_text=True)


def _as_json(value: Any) -> str:
    """For dates, decimals and bytes. Bytes that are no text fail their row."""
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else str(value)


def read_parquet(file: BinaryIO, columns: Columns) -> Iterator[Record]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise ValueError("reading Parquet needs pyarrow: pip install 'outrider[parquet]'") from None
    try:
        table = pyarrow.parquet.ParquetFile(file, buffer_size=_PARQUET_BUFFER_BYTES, pre_buffer=False)
        if not columns.are_among(names := table.schema_arrow.names):
            raise columns.missing_from(names)
        rows = (row for batch in table.iter_batches(_PARQUET_ROWS, use_threads=False) for row in batch.to_pylist())
        for number, row in enumerate(rows):
            yield Record(number, number + 1, json.loads(json.dumps(row, default=_as_json)), unit="row")
    except (pyarrow.ArrowException, OSError) as error:
        raise ValueError(f"the input cannot be read as Parquet: {first_line(error)}") from error
