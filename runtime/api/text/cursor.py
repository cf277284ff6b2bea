"""A place in a text that is still arriving, for parsers that are written as generators.

A method that cannot yet tell what the text holds yields, and looks again when it is resumed. So a parser reads each
character about once, and its result does not depend on how the text was cut. That needs patterns none of whose
matches could grow into a longer one.
"""

from collections.abc import Callable, Generator
from typing import TypeVar

import regex

Result = TypeVar("Result")
Parsing = Generator[None, None, Result]

SPACE = r"[ \t\r\n]*"
_SPACE = regex.compile(SPACE)


class Cursor:
    def __init__(self) -> None:
        self.text = ""
        self.position = 0
        self.finish_reason: str | None = None  # This is None while more text may come.

    def peek(self, pattern: regex.Pattern) -> Parsing[regex.Match | None]:
        """The pattern's match at this position, if it has one."""
        while (match := pattern.match(self.text, self.position, partial=not self.finish_reason)) and match.partial:
            yield
        return match

    def take(self, pattern: regex.Pattern) -> Parsing[regex.Match | None]:
        """Moves past the pattern's match at this position, if it has one, and returns the match."""
        if match := (yield from self.peek(pattern)):
            self.position = match.end()
        return match

    def expect(self, pattern: regex.Pattern) -> Parsing[regex.Match]:
        """Moves past the pattern's match at this position. Raises ValueError if there is none."""
        if not (match := (yield from self.take(pattern))):
            raise ValueError(f"expected {pattern.pattern}")
        return match

    def skip(self, run: regex.Pattern = _SPACE) -> Parsing[None]:
        """Moves past a run of characters, such as `[a-z]*`."""
        while True:
            self.position = run.match(self.text, self.position).end()
            if self.finish_reason or self.position < len(self.text):
                return
            yield

    def find(
        self, pattern: regex.Pattern, passed: Callable[[str], None] = lambda text: None
    ) -> Parsing[regex.Match | None]:
        """Moves to the start of the next match, or to the end. `passed` is given the text that is passed over."""
        while True:
            match = pattern.search(self.text, self.position, partial=not self.finish_reason)
            start = match.start() if match else len(self.text)
            passed(self.text[self.position : start])
            self.position = start
            if self.finish_reason or (match and not match.partial):
                return match
            yield

    def has_stopped(self) -> Parsing[bool]:
        """Whether the model has stopped by itself with only white space left, which is then skipped."""
        start = self.position
        yield from self.skip()
        if self.finish_reason == "stop" and self.position == len(self.text):
            return True
        self.position = start
        return False
