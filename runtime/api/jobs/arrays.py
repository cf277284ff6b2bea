"""A JSON array, read an item at a time."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from runtime.api.jobs.reading import MAX_LINE_CHARACTERS, Record, object_record

_PIECE_CHARACTERS = 2**16
_SPACE = re.compile(r"\s*")
_DECODER = json.JSONDecoder()


class _Text:
    """The part of a file that has been read and not yet used."""

    def __init__(self, file: TextIO) -> None:
        self._file, self._held, self._at = file, "", 0

    def _read_more(self) -> bool:
        """Doubles the text that is held, up to an item's limit, so that a long item is parsed only a few times."""
        held = len(self._held) - self._at
        more = self._file.read(max(_PIECE_CHARACTERS, min(held, MAX_LINE_CHARACTERS - held)))
        self._held, self._at = self._held[self._at :] + more, 0
        return bool(more)

    def peek(self) -> str:
        """The next character that is not a space, or nothing at the end."""
        while True:
            self._at = _SPACE.match(self._held, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._held) or not self._read_more():
                return self._held[self._at : self._at + 1]

    def take(self) -> str:
        character = self.peek()
        self._at += 1
        return character

    def take_value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._held, self._at)
            except json.JSONDecodeError as error:
                if len(self._held) - self._at > MAX_LINE_CHARACTERS:
                    raise ValueError(
                        f"{error.msg.removesuffix(' at')}, or over {MAX_LINE_CHARACTERS:,} characters"
                    ) from None
                if not self._read_more():
                    raise ValueError(error.msg.removesuffix(" at")) from None
                continue
            if end < len(self._held) or isinstance(value, dict):
                self._at = end
                return value
            if not self._read_more():  # a number may go on in the next piece
                raise ValueError("the array does not end")


def read_array(file: TextIO) -> Iterator[Record]:
    """Past a syntax error no row can be told from the next, so that refuses the file."""
    text = _Text(file)
    text.take()
    delimiter = text.take() if text.peek() == "]" else ","
    for number in itertools.count():
        if delimiter == "]":
            break
        try:
            value, delimiter = text.take_value(), text.take()
            if delimiter not in (",", "]"):
                raise ValueError("a comma or ] must follow it")
        except (ValueError, RecursionError) as error:
            raise ValueError(f"row {number + 1} of the input's array is not valid JSON: {error}") from None
        yield object_record(number, number + 1, value, unit="row")
    if text.peek():
        raise ValueError("the input goes on after its JSON array")
