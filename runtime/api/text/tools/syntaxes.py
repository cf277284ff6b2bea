"""The table of the ways in which each family of models writes tool calls.

`reading.py` makes the reader from it, and `structured/calls.py` the grammar. Both take a call to begin at
`CallFormat.opening`, so whatever is read as a call was also constrained. From there on the grammar allows only the
text as the table spells it, and the reader any spacing.
"""

import json
import re
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from runtime.api.text.cursor import SPACE
from runtime.api.text.tools.parameters import Parameter, listed_parameters
from runtime.api.text.tools.toolbox import Json

Call = tuple[str, Json]  # a name and its arguments

NAME, ARGUMENTS, CALL_ID = "NAME", "ARGUMENTS", "ID"  # what varies in `CallFormat.call`
_PIECE = re.compile(r'"[^"]*"|\[[A-Z_]+\]|<[^<>]*>|[,:;] |[\s{}\[\]]|<?[^\s"{}\[\]<]+')


def pieces_of(text: str) -> list[str]:
    """Splits a text of the table into markers, words, spaces, and the tokens of JSON."""
    return _PIECE.findall(text)


def any_spacing(text: str) -> str:
    """A pattern for a text of the table, with any white space between its pieces."""
    return SPACE.join(re.escape(piece.strip()) for piece in pieces_of(text) if piece.strip())


class KeyedArguments(NamedTuple):
    """Arguments that are written one by one, and not as a JSON object."""

    before_key: str
    key: str  # a pattern for the keys that can be written
    after_key: str
    after_value: str
    separator: str

    def spelled(self, value: Any) -> str:
        return value if self is XML and isinstance(value, str) else json.dumps(value, ensure_ascii=False)

    def write(self, arguments: Json) -> str:
        return self.separator.join(
            self.before_key + key + self.after_key + self.spelled(value) + self.after_value
            for key, value in arguments.items()
        )


# A string is written bare between the tags, so only its parameter's schema tells "3" from 3.
XML = KeyedArguments("<parameter=", r"[^<>\n]{1,128}", ">\n", "\n</parameter>\n", "")
KEYWORDS = KeyedArguments("", r"[\w.-]{1,128}", "=", "", ", ")


def xml_closing(parameter: Parameter) -> str:
    """A pattern for what ends a value under a grammar.

    A string that may not be empty begins with no line break, so asking for one keeps it from ending at once.
    """
    has_min_length = any(choice.get("minLength") for choice in parameter.choices)
    return r"\n</parameter>" if has_min_length else r"\n?</parameter>"


class CallFormat(NamedTuple):
    """One way to write calls: marker + before + call + separator + call ... + after."""

    marker: str  # empty if only a tool's name tells the call from prose
    before: str
    call: str
    after: str = ""
    separator: str | None = None  # None if each call has its own marker
    keyed: KeyedArguments | None = None  # None if the arguments are a JSON object
    is_a_slip: bool = False  # it is read, but a grammar leads the model to another format with the same marker

    @property
    def is_object(self) -> bool:
        """Whether the whole call is a JSON object. Its keys are then read in any order."""
        return self.call.startswith("{")

    @property
    def name(self) -> str:
        """A pattern for the names that can be written."""
        return KEYWORDS.key if self.keyed is KEYWORDS else r'[^"<>\[\]{}\n]{1,128}'

    def parts(self) -> tuple[str, str, str, str]:
        """The call as four texts: up to the piece with the name, that piece, up to the arguments, and after them."""
        start, _, end = self.call.partition(ARGUMENTS)
        pieces = pieces_of(start)
        named = next(index for index, piece in enumerate(pieces) if NAME in piece)
        return "".join(pieces[:named]), pieces[named], "".join(pieces[named + 1 :]), end

    def opening(self, name: str) -> str:
        """A pattern for the text that begins a call: the marker, or else all up to a name that matches `name`."""
        if self.marker:
            return re.escape(self.marker)
        head, named, _, _ = self.parts()
        return any_spacing(self.before + head + named).replace(NAME, name)

    def write(self, name: str, arguments: Json) -> str:
        start, _, end = self.call.partition(ARGUMENTS)
        written = self.keyed.write(arguments) if self.keyed else json.dumps(arguments, ensure_ascii=False)
        return start.replace(NAME, name) + written + end

    def can_constrain(self, function: Json) -> bool:
        """Whether a grammar can hold this function's calls to its schema."""
        if self.keyed is None:
            return True
        listed = listed_parameters(function)
        has_legal_keys = listed is not None and all(re.fullmatch(self.keyed.key, key) for key in listed.schemas)
        return has_legal_keys and bool(re.fullmatch(self.name, function["name"]))


class Syntax(NamedTuple):
    """All that one family writes. The first format is the one that its template asks for."""

    formats: tuple[CallFormat, ...]
    between: str = "\n"  # after one format's `after`, and before the next marker
    response_field: Json | None = None  # in place of formats: a checkpoint's own, which only transformers can read

    def constrainable(self, functions: Collection[Json]) -> "Syntax | None":
        """Only the formats in which a grammar can hold every function. None if the first is not among them."""
        formats = tuple(each for each in self.formats if all(map(each.can_constrain, functions)))
        return self._replace(formats=formats) if formats and formats[0] == self.formats[0] else None

    def write(self, calls: Iterable[Call]) -> str:
        """In the first format."""
        format = self.formats[0] if self.formats else _HERMES
        texts = [format.write(name, arguments) for name, arguments in calls]
        groups = texts if format.separator is None else [format.separator.join(texts)]
        return self.between.join(format.marker + format.before + group + format.after for group in groups)

    def spelled(self) -> str:
        """A text that holds each of its markers."""
        if self.response_field:
            return json.dumps(self.response_field, ensure_ascii=False).replace("\\", "")
        return " ".join(each.marker + each.call + each.after for each in self.formats)

    def tags(self) -> list[str]:
        """Those of its markers that are in brackets."""
        return re.findall(r"<[^<>\s]+>|\[[A-Z_]+\]", self.spelled())


_OBJECT = '{"name": "NAME", "arguments": ARGUMENTS}'
_LLAMA_OBJECTS = (
    '{"name": "NAME", "parameters": ARGUMENTS}',
    _OBJECT,
    '{"type": "function", "name": "NAME", "parameters": ARGUMENTS}',
    '{"type": "function", "function": "NAME", "parameters": ARGUMENTS}',
    '{"type": "function", "function": {"name": "NAME", "parameters": ARGUMENTS}}',
    '{"type": "function", "function": {"name": "NAME", "arguments": ARGUMENTS}}',
    '{"function": "NAME", "parameters": ARGUMENTS}',
)
_HERMES = CallFormat("<tool_call>", "\n", _OBJECT, "\n</tool_call>")
_XML = CallFormat("<tool_call>", "\n", "<function=NAME>\nARGUMENTS</function>", "\n</tool_call>", keyed=XML)


def _listed(marker: str, closing: str = "") -> CallFormat:
    return CallFormat(marker, "[", _OBJECT, "]" + closing, separator=", ")


HERMES = Syntax(
    (
        _HERMES,
        _HERMES._replace(separator="\n", is_a_slip=True),
        CallFormat("<tool_call>", "\n[", _OBJECT, "]\n</tool_call>", separator=", ", is_a_slip=True),
    )
)
_QWEN_XML = Syntax(
    (
        _XML,
        _XML._replace(separator="\n", is_a_slip=True),
        CallFormat("<function=", "", "NAME>\nARGUMENTS</function>", "\n</tool_call>", keyed=XML),
        CallFormat("<function=", "", "NAME>\nARGUMENTS</function>", keyed=XML),
        _HERMES._replace(is_a_slip=True),
    )
)
_MISTRAL_LIST = Syntax(
    (_listed("[TOOL_CALLS]"), CallFormat("[TOOL_CALLS]", "", _OBJECT, is_a_slip=True), _listed("")), between=""
)
_MISTRAL = Syntax(
    (
        CallFormat("[TOOL_CALLS]", "", "NAME[ARGS]ARGUMENTS"),
        CallFormat("[TOOL_CALLS]", "", "NAME[CALL_ID]ID[ARGS]ARGUMENTS"),
        CallFormat("[TOOL_CALLS]", "", "NAMEARGUMENTS", is_a_slip=True),
        _listed("[TOOL_CALLS]")._replace(is_a_slip=True),
    ),
    between="",
)
_GRANITE = Syntax(
    (
        _listed("<|tool_call|>"),
        CallFormat("<|tool_call|>", "", _OBJECT, is_a_slip=True),
        _listed("<tool_call>", "</tool_call>"),
        _listed("<tool_call>"),
        _HERMES,
        _listed(""),
    )
)
_PHI = Syntax(
    (
        _listed("<|tool_call|>", "<|/tool_call|>"),
        _listed("<|tool_call|>"),
        CallFormat("<|tool_call|>", "", _OBJECT, "<|/tool_call|>", is_a_slip=True),
        CallFormat("functools[", "", _OBJECT, "]", separator=", "),
        _HERMES,
        _listed(""),
    )
)
_OLMO = Syntax(
    (
        CallFormat("<function_calls>", "", "NAME(ARGUMENTS)", "</function_calls>", "\n", KEYWORDS),
        CallFormat("<function_calls>", "", "NAME(ARGUMENTS)", "</function_calls>", ", ", KEYWORDS, is_a_slip=True),
        CallFormat("<function_calls>", "[", "NAME(ARGUMENTS)", "]</function_calls>", ", ", KEYWORDS, is_a_slip=True),
    )
)
_LLAMA = Syntax(
    (
        *(CallFormat(marker, "", call) for marker in ("", "<|python_tag|>") for call in _LLAMA_OBJECTS),
        CallFormat("<|python_tag|>", "[", _LLAMA_OBJECTS[0], "]", ", ", is_a_slip=True),
        *(CallFormat(marker, "[", "NAME(ARGUMENTS)", "]", ", ", KEYWORDS) for marker in ("", "<|python_tag|>")),
        CallFormat("<|python_tag|>", "", "NAME.call(ARGUMENTS)", keyed=KEYWORDS),
        CallFormat("<function=", "", "NAME>ARGUMENTS", "</function>"),
    ),
    between="; ",
)
_DEEPSEEK = Syntax(
    (
        CallFormat(
            "<｜tool▁calls▁begin｜>",  # noqa: RUF001
            "",
            "<｜tool▁call▁begin｜>function<｜tool▁sep｜>NAME\n```json\nARGUMENTS\n```<｜tool▁call▁end｜>",  # noqa: RUF001
            "<｜tool▁calls▁end｜>",  # noqa: RUF001
            separator="\n",
        ),
    )
)
# The first whose sign is in a chat template is its model's.
BY_SIGN = {
    "<function=": _QWEN_XML,
    "<tool_call>": HERMES,
    "[ARGS]": _MISTRAL,
    "[TOOL_CALLS]": _MISTRAL_LIST,
    "<|tool|>": _PHI,
    "functools[": _PHI,
    "<|tool_call|>": _GRANITE,
    "<function_calls>": _OLMO,
    "ipython": _LLAMA,
    "tool▁calls▁begin": _DEEPSEEK,
}


def syntax_in(chat_template: str) -> Syntax | None:
    return next((syntax for sign, syntax in BY_SIGN.items() if sign in chat_template), None)


def asked_for_hermes(own: Syntax | None) -> Syntax:
    """The syntax of a model whose prompt asks for Hermes' format. It may still write its own."""
    own_formats = (each for each in (own.formats if own else ()) if each.keyed is None)
    return Syntax(tuple(dict.fromkeys((*HERMES.formats, *own_formats))))
