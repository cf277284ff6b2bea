"""Splits an input into records, one line at a time."""

import itertools
import json
import sys
from collections.abc import Iterator
from typing import NamedTuple, TextIO

MAX_LINE_CHARACTERS = 16 * 2**20
_LINES_TO_RECOGNISE = 100


class Record(NamedTuple):
    number: int  # among the non-blank lines, from 0
    line: int  # in the file, from 1
    text: str | None  # None if the line is over the limit
    plain_text: bool = False


def open_input(path: str | int) -> TextIO:
    """Bad bytes survive as surrogates, so that they fail their own row and no other."""
    source = sys.stdin.fileno() if path == "-" else path
    try:
        return open(source, encoding="utf-8-sig", errors="surrogateescape", closefd=isinstance(source, str))
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from error


def is_plain_text(path: str) -> bool:
    return path.lower().endswith(".txt")


def _lines(file: TextIO) -> Iterator[str | None]:
    while line := file.readline(MAX_LINE_CHARACTERS + 1):
        if line.endswith("\n") or len(line) <= MAX_LINE_CHARACTERS:
            yield line.removesuffix("\n").removeprefix("\ufeff")  # files that were joined have a mark each
            continue
        while line and not line.endswith("\n"):
            line = file.readline(MAX_LINE_CHARACTERS)
        yield None


def _is_object(text: str | None) -> bool:
    try:
        return isinstance(json.loads(text or ""), dict)
    except (ValueError, RecursionError):
        return False


def read_records(file: TextIO, plain_text: bool = False) -> Iterator[Record]:
    """Raises ValueError at once if the file is not of the format at all."""
    non_blank = ((line, text) for line, text in enumerate(_lines(file), 1) if text is None or text.strip())
    records = (Record(number, line, text, plain_text) for number, (line, text) in enumerate(non_blank))
    start: list[Record] = []
    for record in itertools.islice(records, _LINES_TO_RECOGNISE):
        start.append(record)
        if "\0" in (start[0].text or "") and not (start[0].text or "").startswith('{"'):
            raise ValueError("the input is not UTF-8 text: it looks binary, or like UTF-16")
        if not plain_text and (start[0].text or "").strip() in ("[", "{"):
            break  # one JSON document, spread over lines
        if plain_text or _is_object(record.text):
            return itertools.chain(start, records)
    if start and not all(record.text is None for record in start):
        raise ValueError(
            'the input is not JSON Lines, with lines such as {"prompt": "Hi"}; name it .txt for one prompt a line'
        )
    return itertools.chain(start, records)
