"""An input's records, and the formats that have one a line: JSON Lines and plain text."""

import itertools
import json
from collections.abc import Iterator
from typing import Any, NamedTuple, TextIO

from runtime.api.text.nesting import TOO_DEEP
from runtime.model.sampling.params import shown

MAX_LINE_CHARACTERS = 16 * 2**20
NOT_TEXT = "the input is not UTF-8 text: it looks binary, or like UTF-16"
_LINES_TO_RECOGNISE = 100


class Record(NamedTuple):
    number: int  # among those that are not blank, from 0
    line: int  # where it starts, from 1
    fields: dict[str, Any] = {}  # noqa: RUF012 (never changed)
    problem: str | None = None  # why it could not be read
    unit: str = "line"  # that `line` counts. It is "row" in a format that has no lines
    has_only_text: bool = False  # as a table's cells have


def is_writable(value: Any) -> bool:
    """Whether a value can be written as JSON in UTF-8."""
    try:
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except (ValueError, TypeError):
        return False
    return True


def record_of(number: int, line: int, text: str | None, plain_text: bool = False) -> Record:
    """Of one line. `text` is None if that is over the limit."""
    if text is None:
        return Record(number, line, problem=f"the line is longer than the limit of {MAX_LINE_CHARACTERS:,} characters")
    try:
        return object_record(number, line, {"prompt": text} if plain_text else json.loads(text))
    except json.JSONDecodeError as error:
        cause = f"not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}"
    except ValueError as error:  # a number with thousands of digits
        cause = str(error)
    except RecursionError:
        cause = TOO_DEEP
    return Record(number, line, problem=cause)


def object_record(number: int, line: int, value: Any, unit: str = "line") -> Record:
    if isinstance(value, dict):
        return Record(number, line, value, unit=unit)
    try:
        return Record(number, line, problem=f"a row must be a JSON object, not {shown(value)}", unit=unit)
    except RecursionError:
        return Record(number, line, problem=TOO_DEEP, unit=unit)


def _lines(file: TextIO) -> Iterator[str | None]:
    while line := file.readline(MAX_LINE_CHARACTERS + 1):
        if line.endswith("\n") or len(line) <= MAX_LINE_CHARACTERS:
            yield line.removesuffix("\n").removeprefix("\ufeff")  # files that were joined have a mark each
            continue
        while line and not line.endswith("\n"):
            line = file.readline(MAX_LINE_CHARACTERS)
        yield None


def read_lines(file: TextIO, plain_text: bool) -> Iterator[Record]:
    """Raises ValueError at once if the file is not of the format at all."""
    non_blank = ((line, text) for line, text in enumerate(_lines(file), 1) if text is None or text.strip())
    lines = ((number, line, text) for number, (line, text) in enumerate(non_blank))
    records = (record_of(*each, plain_text) for each in lines)
    start: list[Record] = []
    has_text = False
    for number, line, text in itertools.islice(lines, _LINES_TO_RECOGNISE):
        start.append(record_of(number, line, text, plain_text))
        has_text |= text is not None
        if number == 0 and text and "\0" in text and not text.startswith('{"'):
            raise ValueError(NOT_TEXT)
        if number == 0 and not plain_text and (text or "").strip() in ("[", "{"):
            break  # one JSON document, spread over lines
        if not start[-1].problem:
            return itertools.chain(start, records)
    if has_text:
        raise ValueError(
            'the input is not JSON Lines, with lines such as {"prompt": "Hi"}; '
            "name it .txt for one prompt a line, .json for an array, or .csv"
        )
    return itertools.chain(start, records)
