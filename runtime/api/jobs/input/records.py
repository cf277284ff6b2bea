"""An input's records, and the readers of JSON Lines, JSON arrays and plain text."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple, TextIO

from runtime.api.text.json_values import TOO_DEEP
from runtime.checks import shown

MAX_LINE_CHARACTERS = 16 * 2**20
NOT_TEXT = "the input is not UTF-8 text: it looks binary, or like UTF-16"
_LINES_TO_RECOGNISE = 100
_READ_CHARACTERS = 2**16
_SPACE = re.compile(r"\s*")
_DECODER = json.JSONDecoder()


class Record(NamedTuple):
    number: int  # Its index among the records that are not blank, from 0.
    line: int  # The line on which it starts, from 1.
    fields: dict[str, Any] = {}  # noqa: RUF012 (never changed)
    problem: str | None = None  # Why it could not be read.
    unit: str = "line"  # What `line` counts, which is "row" in a format that has no lines.
    has_only_text: bool = False  # Whether its fields are a table's cells, which have no types.


def is_writable(value: Any) -> bool:
    """Whether a value can be written as JSON in UTF-8."""
    try:
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except (ValueError, TypeError):
        return False
    return True


def check_writable(name: str, value: Any) -> None:
    if not is_writable(value):
        raise ValueError(f"{shown(name)} holds NaN, an infinity or bad UTF-8")


def record_of(number: int, line: int, text: str | None, plain_text: bool = False) -> Record:
    """The record on one line. `text` is None if the line is over the limit."""
    if text is None:
        return Record(number, line, problem=f"the line is longer than the limit of {MAX_LINE_CHARACTERS:,} characters")
    try:
        return _object_record(number, line, {"prompt": text} if plain_text else json.loads(text))
    except json.JSONDecodeError as error:
        cause = f"not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}"
    except ValueError as error:  # Python refuses a number with thousands of digits.
        cause = str(error)
    except RecursionError:
        cause = TOO_DEEP
    return Record(number, line, problem=cause)


def _object_record(number: int, line: int, value: Any, unit: str = "line") -> Record:
    if isinstance(value, dict):
        return Record(number, line, value, unit=unit)
    try:
        return Record(number, line, problem=f"a row must be a JSON object, not {shown(value)}", unit=unit)
    except RecursionError:
        return Record(number, line, problem=TOO_DEEP, unit=unit)


def _lines(file: TextIO) -> Iterator[str | None]:
    """Each line without its end, or None for a line that is over the limit."""
    while line := file.readline(MAX_LINE_CHARACTERS + 1):
        if line.endswith("\n") or len(line) <= MAX_LINE_CHARACTERS:
            yield line.removesuffix("\n").removeprefix("\ufeff")  # Each of several joined files has a BOM.
            continue
        while line and not line.endswith("\n"):
            line = file.readline(MAX_LINE_CHARACTERS)
        yield None


def read_lines(file: TextIO, plain_text: bool) -> Iterator[Record]:
    """The records of JSON Lines or plain text. Raises ValueError at once if none of the first lines is a record."""
    non_blank = ((line, text) for line, text in enumerate(_lines(file), 1) if text is None or text.strip())
    lines = ((number, line, text) for number, (line, text) in enumerate(non_blank))
    later_records = (record_of(*each, plain_text) for each in lines)  # This goes on where the loop below stops.
    first_records: list[Record] = []
    has_text = False
    for number, line, text in itertools.islice(lines, _LINES_TO_RECOGNISE):
        first_records.append(record_of(number, line, text, plain_text))
        has_text |= text is not None
        if number == 0 and text and "\0" in text and not text.startswith('{"'):
            raise ValueError(NOT_TEXT)
        if number == 0 and not plain_text and (text or "").strip() in ("[", "{"):
            break  # The file is one JSON document, spread over lines.
        if not first_records[-1].problem:
            return itertools.chain(first_records, later_records)
    if has_text:
        raise ValueError(
            'the input is not JSON Lines, with lines such as {"prompt": "Hi"}; '
            "name it .txt for one prompt a line, .json for an array, or .csv"
        )
    return itertools.chain(first_records, later_records)


def _next_symbol(file: TextIO) -> str:
    """Reads the next character that is not white space. At the end of the file there is none."""
    while (character := file.read(1)).isspace():
        pass
    return character


def _array_item(text: str, start: int) -> tuple[Any, int]:
    """The item at `start`, and the position after the comma or bracket that shows the item to be whole."""
    value, end = _DECODER.raw_decode(text, _SPACE.match(text, start).end())  # type: ignore[union-attr]
    end = _SPACE.match(text, end).end()  # type: ignore[union-attr]
    if not text.startswith((",", "]"), end):
        raise json.JSONDecodeError("a comma or ] must follow it", text, end)
    return value, end + 1


def read_array(file: TextIO) -> Iterator[Record]:
    """The items of a JSON array, one at a time. A syntax error refuses the file, since no later item can be found.

    Python's own parser reads each item, so NaN, huge integers and bad UTF-8 fare just as they do in JSON Lines.
    """
    text = _next_symbol(file) + _next_symbol(file)
    position = 2 if text == "[]" else 1
    number = 0
    while not text.endswith("]", 0, position):
        invalid = f"row {number + 1} of the input's array is not valid JSON"
        try:
            value, position = _array_item(text, position)
        except json.JSONDecodeError as error:  # The item may go on in text that has not been read.
            held = len(text) - position
            cause = error.msg.removesuffix(" at")
            if held > MAX_LINE_CHARACTERS:
                raise ValueError(f"{invalid}: {cause}, or over {MAX_LINE_CHARACTERS:,} characters") from None
            # The held text doubles each time, so that a long item is parsed only a few times.
            wanted = max(_READ_CHARACTERS, min(held, MAX_LINE_CHARACTERS - held))
            if not (more := file.read(wanted)):
                raise ValueError(f"{invalid}: {cause}") from None
            text = text[position:] + more
            position = 0
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{invalid}: {error}") from None
        else:
            yield _object_record(number, number + 1, value, unit="row")
            number += 1
    if text[position:].strip() or _next_symbol(file):
        raise ValueError("the input goes on after its JSON array")
