"""Parses tool calls from a reply as it arrives, by the table in `syntaxes.py` or by a response template."""

import json
import re
from functools import lru_cache
from typing import Any

import regex

from runtime.api.text.cursor import SPACE, Cursor, Parsing
from runtime.api.text.json_values import Json, check_nesting
from runtime.api.text.tools import syntaxes
from runtime.api.text.tools.arguments import KeyedParser, compiled, read_literal, skip_string, spaced
from runtime.api.text.tools.parameters import Parameter, literal
from runtime.api.text.tools.syntaxes import Call, CallFormat, Syntax, any_spacing, pieces_of

_KEYS_OF_A_CALL = {"type", "id", "index", "function", "name", "arguments", "parameters"}


class ToolCallParser:
    def __init__(self, syntax: Syntax, functions: dict[str, Json], is_constrained: bool, cursor: Cursor) -> None:
        """Reads calls of `functions` at the cursor. `is_constrained` is whether a grammar constrains them."""
        self._syntax, self._functions, self._is_constrained, self._cursor = syntax, functions, is_constrained, cursor
        self._openings = {each: each.opening(f"(?P<name>{each.name})") for each in syntax.formats}
        patterns = [_anchor(syntax.response_field, "open")] if syntax.response_field else self._openings.values()
        self.opening = compiled("|".join(dict.fromkeys(patterns)), regex.DOTALL)

    def opens_a_call(self, opening: regex.Match) -> bool:
        """Whether a match of `opening` begins a call. With no marker, it does only if it names a function."""
        name = None if self._syntax.response_field else opening.groupdict().get("name")
        return name is None or name in self._functions

    def read(self) -> Parsing[list[Json]]:
        """The calls that share the opening at the cursor, as OpenAI's `function` objects.

        If any cannot be read there are none, and the cursor is left where parsing got furthest.
        """
        cursor = self._cursor
        start = cursor.position
        furthest = cursor.position + 1
        if field := self._syntax.response_field:
            attempts = [self._by_response_template(field)]
        else:
            attempts = [self._in_format(each) for each in self._syntax.formats]
        for attempt in attempts:
            cursor.position = start
            try:
                calls = yield from attempt
                return [self._function(name, arguments) for name, arguments in calls]
            except (ValueError, RecursionError):
                furthest = max(furthest, cursor.position)
        cursor.position = furthest
        return []

    def skip_separator(self) -> Parsing[None]:
        """Moves past what a model writes between calls."""
        cursor, between = self._cursor, self._syntax.between
        has_separator = between.strip() and (yield from cursor.take(spaced(between)))
        if has_separator and not (yield from cursor.peek(self.opening)):  # A marker may begin with a space.
            yield from cursor.skip()

    def _parameters(self, name: str) -> Parameter:
        return Parameter.of_function(self._functions.get(name, {}))

    def _function(self, name: str, arguments: Json) -> Json:
        """OpenAI's `function` object for a call. Raises ValueError if the call is not valid."""
        if name not in self._functions:
            raise ValueError("no such function")
        check_nesting(arguments)
        # Python reads what other parsers cannot, so `dumps` refuses NaN here, and `encode` half a surrogate pair.
        text = json.dumps(self._parameters(name).typed(arguments), ensure_ascii=False, allow_nan=False)
        return {"name": name, "arguments": text.encode().decode()}

    def _in_format(self, format: CallFormat) -> Parsing[list[Call]]:
        cursor = self._cursor
        if not (yield from cursor.peek(compiled(self._openings[format]))):
            raise ValueError("another format")
        cursor.position += len(format.marker)
        yield from cursor.expect(spaced(format.before))
        calls = [(yield from self._call(format))]
        while not (yield from self._closes(format)):
            if format.separator is None:
                raise ValueError("the call is not closed")
            yield from cursor.expect(spaced(format.separator))
            start = cursor.position
            try:
                calls.append((yield from self._call(format)))
            except ValueError:  # If the token limit cut this call off, the whole calls before it still count.
                is_cut_off = cursor.finish_reason == "length" and cursor.position == len(cursor.text)
                if not (is_cut_off and format.separator.strip()):
                    raise
                cursor.position = start
                break
        return calls

    def _closes(self, format: CallFormat) -> Parsing[bool]:
        """Whether the calls end here. The closing text is passed, though a model may stop or call again without it."""
        cursor, start = self._cursor, self._cursor.position
        if format.after and format.marker and (yield from cursor.peek(spaced(format.marker))):
            return True
        for piece in pieces_of(format.after):
            if not ((yield from cursor.take(spaced(piece))) or (yield from cursor.has_stopped())):
                cursor.position = start
                return False
        return True

    def _call(self, format: CallFormat) -> Parsing[Call]:
        cursor = self._cursor
        if format.is_object:
            return _call_of((yield from read_literal(cursor)))
        name = (yield from cursor.expect(_up_to_arguments(format)))["name"]
        if format.keyed:
            keyed_parser = KeyedParser(self._syntax, format, self._is_constrained, cursor)
            arguments = yield from keyed_parser.read(self._parameters(name))
        else:
            arguments = yield from read_literal(cursor)
        yield from cursor.expect(spaced(format.end))
        return _call_of({"name": name, "arguments": arguments})

    def _by_response_template(self, field: Json) -> Parsing[list[Call]]:
        cursor, start = self._cursor, self._cursor.position
        yield from cursor.expect(self.opening)
        closing = _anchor(field, "close")
        is_json = field.get("content") == "json" and not field.get("content_args")
        closing_or_string = compiled(f'{closing}|"' if is_json else closing, regex.DOTALL)
        while end := (yield from cursor.find(closing_or_string)):
            cursor.position = end.end()
            if end[0] != '"':
                break
            yield from skip_string(cursor, '"')
        if not (end or cursor.finish_reason == "stop"):
            raise ValueError("the call is cut off")
        return _read_by(field, cursor.text[start : cursor.position])


@lru_cache(maxsize=64)
def _up_to_arguments(format: CallFormat) -> regex.Pattern:
    """A pattern for a call's text before its arguments, whose group `name` is the function's name."""
    pattern = any_spacing("".join(format.parts())).replace(f"{SPACE}{syntaxes.CALL_ID}{SPACE}", r"\w*")
    pattern = SPACE + pattern.replace(syntaxes.NAME, f"(?P<name>{format.name}?)")
    if format.keyed is None:
        return regex.compile(pattern + SPACE + r"(?=\{)")
    return regex.compile(pattern + SPACE + "(?=<)" if format.keyed.closing else pattern)  # A tag may end the name.


def _call_of(written: Any) -> Call:
    """The name and the arguments in a JSON object that has the keys of any family, or OpenAI's."""
    if isinstance(written, dict) and isinstance(written.get("function"), dict):
        written = {key: value for key, value in written.items() if key != "function"} | written["function"]
    if not isinstance(written, dict) or written.keys() - _KEYS_OF_A_CALL:
        raise ValueError("not a call")
    name = written.get("name", written.get("function"))
    arguments = written.get("arguments", written.get("parameters")) or {}
    arguments = literal(arguments) if isinstance(arguments, str) else arguments
    if not (isinstance(name, str) and isinstance(arguments, dict)):
        raise ValueError("a call is a name and an object")
    return name, arguments


def _anchor(field: Json, which: str) -> str:
    """The pattern of a response field's `open` or `close`."""
    literals = [field[which]] if isinstance(field.get(which), str) else field.get(which, ())
    pattern = "|".join(map(re.escape, sorted(literals, key=len, reverse=True)))
    return pattern or field.get(f"{which}_pattern", "(?!)")


def _read_by(field: Json, text: str) -> list[Call]:
    """The calls in a text that is one whole region of a response field. Raises ValueError if there are none."""
    from transformers.utils.chat_parsing import parse_response

    whole = {key: value for key, value in field.items() if key != "close"}
    whole["close_pattern"] = rf"(?:{_anchor(field, 'close')})\Z"
    try:
        parsed = parse_response(text, {"start_anchor_pattern": r"\A", "fields": {"calls": whole}}, prefix="")["calls"]
    except (KeyError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"not a call: {error!r}") from error
    return list(map(_call_of, _flat(parsed)))


def _flat(value: Any) -> list[Any]:
    return [item for each in value for item in _flat(each)] if isinstance(value, list) else [value]


def syntax_of_field(field: Json, by_template: Syntax | None) -> Syntax:
    """The syntax for the `tool_calls` field of a checkpoint's response template.

    A family from the table is preferred if the field reads its calls, since a grammar can be made for that.
    `by_template` is the family that the chat template suggests, and is tried first.
    """
    sample = ("name", {"key": "value"})
    for syntax in filter(None, (by_template, *syntaxes.BY_TEMPLATE_MARKER.values())):
        try:
            if _read_by(field, syntax.write([sample])) == [sample]:
                return syntax
        except ValueError:
            continue
    return Syntax((), response_field=field)
