"""Refuses a Parquet file that would unpack to too much memory, before any of it is unpacked.

A reader unpacks a whole page of each column at a time. Only a page's own header has its size, and pyarrow does not show
page headers, so they are read here. They are structs in Thrift's compact protocol.
"""

from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

MAX_ROW_BYTES = 2**25
# The pages that are held at once may unpack to this ratio times their size in the file, plus this excess.
# pyarrow takes about twice a page's size, since it also makes room for the decoded values.
_USUAL_RATIO = 10
MAX_EXCESS_BYTES = 2**27
_BYTES_A_VALUE = 32  # What a number in a list takes in Python.

_TRUE, _FALSE, _I16, _I32, _I64, _BINARY, _STRUCT = 1, 2, 4, 5, 6, 8, 12  # Thrift's codes for types.
_UNPACKED_SIZE, _PACKED_SIZE, _DICTIONARY_HEADER = 2, 3, 7  # The numbers of a PageHeader's fields.
_ENTRIES = 1  # The number of a DictionaryPageHeader's field.


class _Page(NamedTuple):
    unpacked_bytes: int
    packed_bytes: int
    dictionary_entries: int  # 0 for a page of data


def _varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        (byte,) = file.read(1)
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value
    raise ValueError("a number does not end")


def _integer(file: BinaryIO) -> int:
    zigzag = _varint(file)
    return (zigzag >> 1) ^ -(zigzag & 1)


def _struct(file: BinaryIO) -> dict[int, Any]:
    """The integers and structs among a struct's fields, by their numbers."""
    fields: dict[int, Any] = {}
    number = 0
    while tag := file.read(1)[0]:
        step, kind = divmod(tag, 16)
        number = number + step if step else _integer(file)
        if kind in (_I16, _I32, _I64):
            fields[number] = _integer(file)
        elif kind == _STRUCT:
            fields[number] = _struct(file)
        elif kind == _BINARY:
            file.seek(_varint(file), 1)
        elif kind not in (_TRUE, _FALSE):
            raise ValueError(f"a field has the type {kind}")
    return fields


def _pages(file: BinaryIO, column: Any) -> Iterator[_Page]:
    # Some writers give an offset of 0 for a dictionary that is not there.
    start = min(filter(None, [column.dictionary_page_offset, column.data_page_offset]))
    position = start
    while position < start + column.total_compressed_size:
        file.seek(position)
        header = _struct(file)
        entries = header.get(_DICTIONARY_HEADER, {}).get(_ENTRIES, 0)
        yield _Page(header[_UNPACKED_SIZE], header[_PACKED_SIZE], entries)
        position = file.tell() + max(0, header[_PACKED_SIZE])


def _excess_bytes(page: _Page) -> int:
    return max(0, page.unpacked_bytes - _USUAL_RATIO * page.packed_bytes)


def check_row_group(file: BinaryIO, group: Any) -> None:
    """Raises ValueError if the pages that are held at once, or the group's average row, would be too large."""
    if not group.num_rows:
        return
    excess_bytes = row_bytes = 0
    for column in map(group.column, range(group.num_columns)):
        try:
            pages = list(_pages(file, column))
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise OSError(f"a page's header is damaged: {error}") from error
        dictionaries = [page for page in pages if page.dictionary_entries]
        excess_bytes += max((_excess_bytes(page) for page in pages if not page.dictionary_entries), default=0)
        excess_bytes += sum(map(_excess_bytes, dictionaries))
        entry_bytes = sum(page.unpacked_bytes // page.dictionary_entries for page in dictionaries)
        row_bytes += (_BYTES_A_VALUE + entry_bytes) * column.num_values // group.num_rows
    if excess_bytes > MAX_EXCESS_BYTES:
        raise ValueError(
            f"the input's pages unpack to more than the limit of {_USUAL_RATIO} times their size plus "
            f"{MAX_EXCESS_BYTES:,} bytes; write it with smaller row groups"
        )
    if row_bytes > MAX_ROW_BYTES:
        raise ValueError(
            f"the input's rows unpack to about {row_bytes:,} bytes each, over the limit of {MAX_ROW_BYTES:,}"
        )
