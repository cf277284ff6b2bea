"""Parses tool calls from a reply as it arrives, by the table in `syntaxes.py` or by a response template."""

import json
import re
from functools import lru_cache
from typing import Any

import regex

from runtime.api.text.cursor import SPACE, Cursor, Parsing
from runtime.api.text.json_values import Json, check_nesting
from runtime.api.text.tools import syntaxes
from runtime.api.text.tools.parameters import Parameter, literal
from runtime.api.text.tools.syntaxes import XML, Call, CallFormat, KeyedArguments, Syntax, any_spacing, pieces_of

_KEYS_OF_A_CALL = {"type", "id", "index", "function", "name", "arguments", "parameters"}
_WORD = regex.compile(r"[\w.+-]*")
_BETWEEN_BRACKETS = regex.compile(r"[\w.+\s,:-]*")
_VALUE_START = regex.compile(r"""[\[{("']""")
_BRACKET_OR_QUOTE = regex.compile(r"""[\[\]{}()"']""")
_WITHIN_STRING = {quote: regex.compile(rf"\\.|{quote}|\n") for quote in "\"'"}
_LINE_BREAK = regex.compile(r"\n")
_XML_VALUE_END = regex.compile(rf"\n?(?P<closing></parameter>)|\n<parameter=(?P<key>{XML.key})>|\n</function>")
_AFTER_XML_CALL = regex.compile(f"{SPACE}(?:</tool_call>|<function=)")
_AFTER_XML_VALUE = regex.compile(f"{SPACE}(?:<parameter=|</function>)")
_compiled = lru_cache(maxsize=1024)(regex.compile)


@lru_cache(maxsize=1024)
def _spaced(text: str) -> regex.Pattern:
    """A pattern for a fixed text of a format, with any spacing. If the text is only white space, it matches at once."""
    pattern = any_spacing(text)
    return regex.compile(pattern and SPACE + pattern)


class ToolCallParser:
    def __init__(self, syntax: Syntax, functions: dict[str, Json], is_constrained: bool, cursor: Cursor) -> None:
        """Reads calls of `functions` at the cursor. `is_constrained` is whether a grammar constrains them."""
        self._syntax, self._functions, self._is_constrained, self._cursor = syntax, functions, is_constrained, cursor
        self._openings = {each: each.opening(f"(?P<name>{each.name})") for each in syntax.formats}
        patterns = [_anchor(syntax.response_field, "open")] if syntax.response_field else self._openings.values()
        self.opening = _compiled("|".join(dict.fromkeys(patterns)), regex.DOTALL)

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
        if self._syntax.between.strip() and (yield from self._cursor.take(_spaced(self._syntax.between))):
            yield from self._cursor.skip()

    def _parameters(self, name: str) -> Parameter:
        return Parameter.of_function(self._functions.get(name, {}))

    def _function(self, name: str, arguments: Json) -> Json:
        if name not in self._functions:
            raise ValueError("no such function")
        check_nesting(arguments)
        # Both steps raise ValueError for what Python reads but others cannot: NaN, and half a surrogate pair.
        text = json.dumps(self._parameters(name).typed(arguments), ensure_ascii=False, allow_nan=False)
        return {"name": name, "arguments": text.encode().decode()}

    def _in_format(self, format: CallFormat) -> Parsing[list[Call]]:
        cursor = self._cursor
        if not (yield from cursor.peek(_compiled(self._openings[format]))):
            raise ValueError("another format")
        cursor.position += len(format.marker)
        yield from cursor.expect(_spaced(format.before))
        calls = [(yield from self._call(format))]
        while not (yield from self._closes(format)):
            if format.separator is None:
                raise ValueError("the call is not closed")
            yield from cursor.expect(_spaced(format.separator))
            start = cursor.position
            try:
                calls.append((yield from self._call(format)))
            except ValueError:
                is_cut_off = cursor.finish_reason == "length" and cursor.position == len(cursor.text)
                if not (is_cut_off and format.separator.strip()):
                    raise
                cursor.position = start
                break
        return calls

    def _closes(self, format: CallFormat) -> Parsing[bool]:
        """Whether the calls end here. The closing text is passed, though a model may stop or call again without it."""
        cursor, start = self._cursor, self._cursor.position
        if format.after and format.marker and (yield from cursor.peek(_spaced(format.marker))):
            return True
        for piece in pieces_of(format.after):
            if not ((yield from cursor.take(_spaced(piece))) or (yield from cursor.has_stopped())):
                cursor.position = start
                return False
        return True

    def _call(self, format: CallFormat) -> Parsing[Call]:
        cursor = self._cursor
        if format.is_object:
            return _call_of((yield from self._literal()))
        name = (yield from cursor.expect(_up_to_arguments(format)))["name"]
        end = _spaced(format.parts()[-1])
        if format.keyed:
            return name, (yield from self._keyed_arguments(format.keyed, self._parameters(name), end))
        arguments = yield from self._literal()
        yield from cursor.expect(end)
        return _call_of({"name": name, "arguments": arguments})

    def _keyed_arguments(self, keyed: KeyedArguments, parameters: Parameter, end: regex.Pattern) -> Parsing[Json]:
        cursor, arguments = self._cursor, {}
        key_pattern = _compiled(f"{SPACE}{keyed.before_key}({keyed.key}){SPACE}{keyed.after_key.strip()}")
        while not (yield from cursor.take(end)):
            key = (yield from cursor.expect(key_pattern))[1]
            arguments[key] = yield from (self._xml_value(key, parameters) if keyed is XML else self._literal())
            yield from cursor.take(_spaced(keyed.separator))
        return arguments

    def _xml_value(self, key: str, parameters: Parameter) -> Parsing[Any]:
        cursor = self._cursor
        parameter = parameters.member(key)
        yield from cursor.take(_LINE_BREAK)
        start = cursor.position
        if not parameter.is_bare_string and (yield from cursor.peek(_VALUE_START)):
            yield from self._skip_literal()  # A closing tag within one of the literal's strings closes nothing.
            if cursor.text[cursor.position - 1] == "\n":  # The text was no literal, so this may end the value.
                cursor.position -= 1
        if not self._is_constrained:
            end = yield from self._end_of_free_value(parameters)
        elif closing := (yield from cursor.find(_compiled(parameter.xml_closing))):
            end, cursor.position = closing.span()
        else:
            raise ValueError("the value is not closed")
        return parameter.from_text(cursor.text[start:end])

    def _end_of_free_value(self, parameters: Parameter) -> Parsing[int]:
        """Where an unconstrained XML value ends. It may quote its closing tag or lack one, so what follows decides."""
        cursor = self._cursor
        while end := (yield from cursor.find(_XML_VALUE_END)):
            cursor.position = end.end()
            if end["closing"]:
                is_the_end = bool((yield from cursor.peek(_AFTER_XML_VALUE)))
            elif end["key"]:
                is_the_end = parameters.declares(end["key"])
            else:
                is_the_end = bool((yield from cursor.peek(_AFTER_XML_CALL)) or (yield from cursor.has_stopped()))
            if is_the_end:
                cursor.position = end.end() if end["closing"] else end.start()
                return end.start()
        raise ValueError("the value is not closed")

    def _literal(self) -> Parsing[Any]:
        cursor = self._cursor
        yield from cursor.skip()
        start = cursor.position
        yield from self._skip_literal() if (yield from cursor.peek(_VALUE_START)) else cursor.skip(_WORD)
        return literal(cursor.text[start : cursor.position])

    def _skip_literal(self) -> Parsing[None]:
        """Moves past the string or the brackets that open here, or up to what no literal can hold."""
        cursor, depth = self._cursor, 0
        while mark := (yield from cursor.take(_BRACKET_OR_QUOTE)):
            if mark[0] not in _WITHIN_STRING:
                depth += 1 if mark[0] in "[{(" else -1
            elif not (yield from self._skip_string(mark[0])):
                return
            if depth == 0:
                return
            yield from cursor.skip(_BETWEEN_BRACKETS)

    def _skip_string(self, quote: str) -> Parsing[bool]:
        """Moves from after an opening quote to after the closing one. Returns False if the line ends first."""
        while (mark := (yield from self._cursor.find(_WITHIN_STRING[quote]))) and mark[0] != "\n":
            self._cursor.position = mark.end()
            if mark[0] == quote:
                return True
        return False

    def _by_response_template(self, field: Json) -> Parsing[list[Call]]:
        cursor, start = self._cursor, self._cursor.position
        yield from cursor.expect(self.opening)
        closing = _anchor(field, "close")
        is_json = field.get("content") == "json" and not field.get("content_args")
        closing_or_string = _compiled(f'{closing}|"' if is_json else closing, regex.DOTALL)
        while end := (yield from cursor.find(closing_or_string)):
            cursor.position = end.end()
            if end[0] != '"':
                break
            yield from self._skip_string('"')
        if not (end or cursor.finish_reason == "stop"):
            raise ValueError("the call is cut off")
        return _read_by(field, cursor.text[start : cursor.position])


@lru_cache(maxsize=64)
def _up_to_arguments(format: CallFormat) -> regex.Pattern:
    head, named, middle, _ = format.parts()
    pattern = any_spacing(head + named + middle).replace(f"{SPACE}{syntaxes.CALL_ID}{SPACE}", r"\w*")
    pattern = SPACE + pattern.replace(syntaxes.NAME, f"(?P<name>{format.name}?)")
    return regex.compile(pattern if format.keyed else pattern + SPACE + r"(?=\{)")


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
