"""Parses the arguments of a call as they arrive: as one literal, or key by key."""

import re
from functools import lru_cache
from typing import Any

import regex

from runtime.api.text.cursor import SPACE, Cursor, Parsing
from runtime.api.text.json_values import Json
from runtime.api.text.tools.parameters import Parameter, literal
from runtime.api.text.tools.syntaxes import NAME, CallFormat, KeyedArguments, Syntax, any_spacing

_WORD = regex.compile(r"[\w.+-]*")
_BETWEEN_BRACKETS = regex.compile(r"[\w.+\s,:-]*")
_VALUE_START = regex.compile(r"""[\[{("']""")
_BRACKET_OR_QUOTE = regex.compile(r"""[\[\]{}()"']""")
_WITHIN_STRING = {quote: regex.compile(rf"\\.|{quote}|\n") for quote in "\"'"}
compiled = lru_cache(maxsize=1024)(regex.compile)


@lru_cache(maxsize=1024)
def spaced(*texts: str) -> regex.Pattern:
    """A pattern for any of these fixed texts, with any spacing. If all are only white space, it matches at once."""
    pattern = "|".join(filter(None, map(any_spacing, texts)))
    return regex.compile(pattern and f"{SPACE}(?:{pattern})")


def read_literal(cursor: Cursor) -> Parsing[Any]:
    """A value in JSON, or as Python spells it."""
    yield from cursor.skip()
    start = cursor.position
    yield from _skip_literal(cursor) if (yield from cursor.peek(_VALUE_START)) else cursor.skip(_WORD)
    return literal(cursor.text[start : cursor.position])


def _skip_literal(cursor: Cursor) -> Parsing[None]:
    """Moves past the string or the brackets that open here, or up to what no literal can hold."""
    depth = 0
    while mark := (yield from cursor.take(_BRACKET_OR_QUOTE)):
        if mark[0] not in _WITHIN_STRING:
            depth += 1 if mark[0] in "[{(" else -1
        elif not (yield from skip_string(cursor, mark[0])):
            return
        if depth == 0:
            return
        yield from cursor.skip(_BETWEEN_BRACKETS)


def skip_string(cursor: Cursor, quote: str) -> Parsing[bool]:
    """Moves from after an opening quote to after the closing one. Returns False if the line ends first."""
    while (mark := (yield from cursor.find(_WITHIN_STRING[quote]))) and mark[0] != "\n":
        cursor.position = mark.end()
        if mark[0] == quote:
            return True
    return False


class KeyedParser:
    def __init__(self, syntax: Syntax, format: CallFormat, is_constrained: bool, cursor: Cursor) -> None:
        """Reads arguments in one of the syntax's keyed formats. `is_constrained` is whether a grammar wrote them."""
        assert format.keyed is not None
        self._syntax, self._format, self._is_constrained, self._cursor = syntax, format, is_constrained, cursor
        self._keyed: KeyedArguments = format.keyed
        before_key, after_key = any_spacing(format.keyed.before_key), any_spacing(format.keyed.after_key)
        self._key = f"{before_key}(?P<key>{format.keyed.key}){SPACE}{after_key}"

    def read(self, parameters: Parameter) -> Parsing[Json]:
        cursor, arguments = self._cursor, {}
        while (key := (yield from self._next_key())) is not None:
            arguments[key] = yield from (self._tagged_value(key, parameters) if self._keyed.closing else self._value())
            yield from cursor.take(spaced(self._keyed.separator))
        return arguments

    def _next_key(self) -> Parsing[str | None]:
        """Moves past a key and up to its value, if a key comes next."""
        cursor = self._cursor
        if self._keyed.quote and (yield from cursor.peek(spaced(self._keyed.quote, '"'))):
            key = yield from self._value()
            yield from cursor.expect(spaced(self._keyed.after_key))
            return key
        bare = yield from cursor.take(compiled(SPACE + self._key))
        return bare["key"] if bare else None

    def _value(self) -> Parsing[Any]:
        """A literal. With a `quote`, the strings within it may have that quote, and the keys need none."""
        cursor, quote = self._cursor, self._keyed.quote
        if not quote:
            return (yield from read_literal(cursor))
        if (yield from cursor.take(spaced(quote))):
            return (yield from self._text_up_to(re.escape(quote)))
        if (yield from cursor.take(spaced("{"))):
            members = yield from self.read(Parameter({}, {}))
            yield from cursor.expect(spaced("}"))
            return members
        if not (yield from cursor.take(spaced("["))):
            return (yield from read_literal(cursor))
        items = []
        while not (yield from cursor.take(spaced("]"))):
            items.append((yield from self._value()))
            yield from cursor.take(spaced(self._keyed.separator))
        return items

    def _text_up_to(self, closing: str) -> Parsing[str]:
        """Moves past the next match of the pattern `closing`, and returns the text before it."""
        cursor, start = self._cursor, self._cursor.position
        if not (end := (yield from cursor.find(compiled(closing)))):
            raise ValueError("the value is not closed")
        cursor.position = end.end()
        return cursor.text[start : end.start()]

    def _tagged_value(self, key: str, parameters: Parameter) -> Parsing[Any]:
        cursor, keyed = self._cursor, self._keyed
        parameter = parameters.member(key)
        yield from cursor.take(compiled(keyed.padding))
        start = cursor.position
        if not parameter.is_bare_string and (yield from cursor.peek(_VALUE_START)):
            yield from _skip_literal(cursor)  # A closing tag within one of the literal's strings closes nothing.
            if cursor.text[cursor.position - 1] == "\n":  # The text was no literal, so this break may end the value.
                cursor.position -= 1
        skipped = cursor.text[start : cursor.position]
        closing = f"(?:{keyed.padding})?{re.escape(keyed.closing)}"
        rest = yield from self._text_up_to(closing) if self._is_constrained else self._free_text(closing, parameters)
        return parameter.from_text(skipped + rest)

    def _free_text(self, closing: str, parameters: Parameter) -> Parsing[str]:
        """An unconstrained value between tags. It may quote its closing tag or lack one, so what follows decides."""
        cursor, format, start = self._cursor, self._format, self._cursor.position
        call_ends = [format.end] if format.end else [format.after, format.marker]
        after_value = spaced(self._keyed.before_key, *call_ends)
        between_calls = (text for each in self._syntax.formats for text in (each.after, each.marker) if each.keyed)
        after_call = spaced(format.call.partition(NAME)[0], *between_calls)
        value_end = compiled(f"(?P<closing>{closing})|\n{self._key}|\n{re.escape(call_ends[0])}")
        while end := (yield from cursor.find(value_end)):
            cursor.position = end.end()
            if end["key"]:
                is_the_end = parameters.declares(end["key"])
            else:
                following = yield from cursor.peek(after_value if end["closing"] else after_call)
                is_the_end = bool(following or (yield from cursor.has_stopped()))
            if is_the_end:
                cursor.position = end.end() if end["closing"] else end.start()
                return cursor.text[start : end.start()]
        raise ValueError("the value is not closed")
