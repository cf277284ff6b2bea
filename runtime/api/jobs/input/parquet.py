"""Inputs in Parquet, as the rows that JSON Lines would have held."""

import math
from collections.abc import Iterator
from types import ModuleType
from typing import Any, BinaryIO

from runtime.api.jobs.columns import Columns
from runtime.api.jobs.conversations import from_json_text
from runtime.api.jobs.input.parquet_limits import MAX_ROW_BYTES, check_row_group
from runtime.api.jobs.input.records import Record
from runtime.errors import first_line

_BUFFER_BYTES = 2**20


def import_pyarrow() -> ModuleType:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise ValueError("Parquet needs pyarrow: pip install 'outrider[parquet]'") from None
    return pyarrow


def _text_or_bytes(data: bytes) -> str | bytes:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data


def _is_artefact(name: str, value: Any) -> bool:
    """Whether a row's cell is there only because a table has no gaps, or because pandas stored its index."""
    return value is None or (isinstance(value, float) and math.isnan(value)) or name.startswith("__index_level_")


class _Converter:
    """Turns Arrow's scalars into JSON's values. Dates, decimals and the like become text."""

    def __init__(self, pyarrow: ModuleType, keeps_artefacts: bool) -> None:
        self._pyarrow, self._keeps_artefacts = pyarrow, keeps_artefacts

    def row(self, batch: Any) -> dict[str, Any]:
        cells = {name: self._value(column[0]) for name, column in zip(batch.schema.names, batch.columns, strict=True)}
        return {name: cell for name, cell in cells.items() if self._keeps_artefacts or not _is_artefact(name, cell)}

    def _value(self, scalar: Any) -> Any:
        pyarrow = self._pyarrow
        if not scalar.is_valid:
            return None
        if isinstance(scalar, pyarrow.StructScalar):  # A struct has every row's keys, with nulls for the missing ones.
            return {name: self._value(item) for name, item in scalar.items() if item.is_valid or self._keeps_artefacts}
        if isinstance(scalar, pyarrow.MapScalar):
            pairs = [[self._value(entry[0]), self._value(entry[1])] for entry in scalar.values]
            return pairs if self._keeps_artefacts else {str(key): item for key, item in pairs}
        if isinstance(scalar, pyarrow.ListScalar):
            items = scalar.values
            return items.to_pylist() if pyarrow.types.is_integer(items.type) else list(map(self._value, items))
        if isinstance(scalar, pyarrow.DictionaryScalar):
            return self._value(scalar.value)
        if isinstance(scalar, pyarrow.BinaryScalar):  # A string is a binary scalar too.
            return _text_or_bytes(scalar.as_buffer().to_pybytes())
        if getattr(scalar.type, "extension_name", None) == "arrow.json" and not self._keeps_artefacts:
            return from_json_text(self._value(scalar.value))
        try:
            value = scalar.as_py()
        except (ValueError, OverflowError):  # Python's times have no nanoseconds, and end with the year 9999.
            return scalar.cast(pyarrow.string()).as_py()
        return value if isinstance(value, bool | int | float | list | dict) else str(value)


def read_parquet(file: BinaryIO, columns: Columns, keeps_artefacts: bool) -> Iterator[Record]:
    """The file's records, unpacked one at a time, since a few of its bytes can stand for any number of large cells."""
    pyarrow = import_pyarrow()
    converter = _Converter(pyarrow, keeps_artefacts)
    try:
        table = pyarrow.parquet.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
        if not columns.are_among(names := table.schema_arrow.names):
            raise columns.missing_from(names)
        for group in range(table.num_row_groups):
            check_row_group(file, table.metadata.row_group(group))
        for number, batch in enumerate(table.iter_batches(batch_size=1, use_threads=False)):
            if batch.nbytes > MAX_ROW_BYTES:
                yield Record(number, number + 1, problem=f"it is over the limit of {MAX_ROW_BYTES:,} bytes", unit="row")
            else:
                yield Record(number, number + 1, converter.row(batch), unit="row")
    except (pyarrow.ArrowException, OSError) as error:
        raise ValueError(f"the input cannot be read as Parquet: {first_line(error)}") from error
