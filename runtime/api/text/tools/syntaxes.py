"""The table of the ways in which each family of models writes tool calls.

`parser.py` makes the parser from this table, and `structured/calls.py` the grammar. Both take a call to begin at
`CallFormat.opening`, so whatever is parsed as a call was also constrained. From there on the grammar allows only the
text as the table spells it, while the parser allows any spacing.
"""

import json
import re
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from runtime.api.text.cursor import SPACE
from runtime.api.text.json_values import Json
from runtime.api.text.tools.parameters import listed_parameters

Call = tuple[str, Json]  # A function's name, and its arguments.

NAME, ARGUMENTS, CALL_ID = "NAME", "ARGUMENTS", "ID"  # These are the placeholders in `CallFormat.call`.
_PIECE = re.compile(r'"[^"]*"|\[[A-Z_]+\]|<[^<>]*>|[,:;] |[\s{}\[\]"]|<?[^\s"{}\[\]<]+')


def pieces_of(text: str) -> list[str]:
    """Splits a text of the table into markers, words, spaces, and the tokens of JSON."""
    return _PIECE.findall(text)


def any_spacing(text: str) -> str:
    """A pattern for a text of the table, with any white space between its pieces."""
    return SPACE.join(re.escape(piece.strip()) for piece in pieces_of(text) if piece.strip())


class KeyedArguments(NamedTuple):
    """Arguments that are written one by one, and not as a JSON object."""

    before_key: str
    key: str  # A pattern for the keys that can be written.
    after_key: str
    after_value: str
    separator: str
    quote: str = ""  # The format's own quote for strings, which have no escapes. Nested objects are then keyed too.
    sorts_keys: bool = False  # Whether the model learnt to write keys in alphabetical order.

    @property
    def closing(self) -> str:
        """Any tag that closes a value. A string is bare between tags, so only its schema tells "3" from 3."""
        return self.after_value.strip()

    @property
    def padding(self) -> str:
        """Any line break between a value and its tags."""
        return "\n" if self.after_value.startswith("\n") else ""

    def can_write(self, keys: Iterable[str]) -> bool:
        return all(re.fullmatch(self.key, key) for key in keys)

    def in_order(self, keys: Iterable[str]) -> list[str]:
        """The keys in the order in which the model writes them."""
        return sorted(keys, key=str.lower) if self.sorts_keys else list(keys)

    def spelled(self, value: Any) -> str:
        if isinstance(value, str) and (self.closing or self.quote):
            return self.quote + value + self.quote
        if isinstance(value, dict) and self.quote:
            return "{" + self.write(value) + "}"
        if isinstance(value, list) and self.quote:
            return "[" + self.separator.join(map(self.spelled, value)) + "]"
        return json.dumps(value, ensure_ascii=False)

    def write(self, arguments: Json) -> str:
        keys = self.in_order(arguments)
        return self.separator.join(
            self.before_key + key + self.after_key + self.spelled(arguments[key]) + self.after_value for key in keys
        )


_KEY_IN_A_TAG = r"[^<>\n]{1,128}"
_KEYWORDS = KeyedArguments("", r"[\w.-]{1,128}", "=", "", ", ")
_QWEN_TAGS = KeyedArguments("<parameter=", _KEY_IN_A_TAG, ">\n", "\n</parameter>\n", "")
_MINIMAX_TAGS = KeyedArguments('<parameter name="', r'[^"<>\n]{1,128}', '">', "</parameter>\n", "")
_GLM_TAGS = KeyedArguments("<arg_key>", _KEY_IN_A_TAG, "</arg_key>\n<arg_value>", "</arg_value>\n", "")
_GLM_4_7_TAGS = KeyedArguments("<arg_key>", _KEY_IN_A_TAG, "</arg_key><arg_value>", "</arg_value>", "")
_GEMMA_KEYS = KeyedArguments("", r"[\w$@][\w$@ ./-]{0,127}", ":", "", ",", quote='<|"|>', sorts_keys=True)


class CallParts(NamedTuple):
    """The text of a call before its arguments, cut around its name."""

    head: str  # The text before the piece that has the name.
    named: str  # The piece that has the name, such as `<function=NAME>`.
    middle: str  # The text from that piece up to the arguments.


class CallFormat(NamedTuple):
    """One way to write calls: marker + before + call + separator + call ... + after."""

    marker: str  # This is empty if only a tool's name tells the call from prose.
    before: str
    call: str  # One call's text, with the placeholders NAME and ARGUMENTS.
    after: str = ""
    separator: str | None = None  # This is None if each call has its own marker.
    keyed: KeyedArguments | None = None  # This is None if the arguments are a JSON object.
    parse_only: bool = False  # Models write this format by mistake. A grammar leads them to another with its marker.

    @property
    def is_object(self) -> bool:
        """Whether the whole call is a JSON object. Its keys are then read in any order."""
        return self.call.startswith("{")

    @property
    def name(self) -> str:
        """A pattern for the names that can be written."""
        return _KEYWORDS.key if self.keyed is _KEYWORDS else r'[^"<>\[\]{}\n]{1,128}'

    @property
    def end(self) -> str:
        """The call's text after its arguments."""
        return self.call.partition(ARGUMENTS)[2]

    def parts(self) -> CallParts:
        pieces = pieces_of(self.call.partition(ARGUMENTS)[0])
        named = next(index for index, piece in enumerate(pieces) if NAME in piece)
        return CallParts("".join(pieces[:named]), pieces[named], "".join(pieces[named + 1 :]))

    def opening(self, name: str) -> str:
        """A pattern for the text that begins a call: the marker, or else all up to a name that matches `name`."""
        if self.marker:
            return re.escape(self.marker)
        head, named, _ = self.parts()
        return any_spacing(self.before + head + named).replace(NAME, name)

    def write(self, name: str, arguments: Json) -> str:
        start, _, end = self.call.partition(ARGUMENTS)
        written = self.keyed.write(arguments) if self.keyed else json.dumps(arguments, ensure_ascii=False)
        return start.replace(NAME, name) + written + end

    def can_constrain(self, function: Json) -> bool:
        """Whether a grammar can make this function's calls follow its schema in this format."""
        if self.keyed is None:
            return True
        listed = listed_parameters(function)
        has_legal_keys = listed is not None and self.keyed.can_write(listed.schemas)
        return has_legal_keys and bool(re.fullmatch(self.name, function["name"]))


class Syntax(NamedTuple):
    """The formats in which one family of models writes calls. The first is the one that its template asks for."""

    formats: tuple[CallFormat, ...]
    between: str = "\n"  # The text after one format's `after`, and before the next marker.
    response_field: Json | None = None  # In place of formats: a checkpoint's own, which only transformers can parse.
    lead: str = ""  # The white space with which the model begins a reply.
    end_tokens: tuple[str, ...] = ()  # These end a turn, even if the checkpoint does not list them.

    def constrainable(self, functions: Collection[Json]) -> "Syntax | None":
        """This syntax with only the formats that can constrain every function, or None if the first format cannot."""
        formats = tuple(each for each in self.formats if all(map(each.can_constrain, functions)))
        return self._replace(formats=formats) if formats and formats[0] == self.formats[0] else None

    def write(self, calls: Iterable[Call]) -> str:
        """The calls as text, in the first format."""
        format = self.formats[0] if self.formats else _HERMES
        texts = [format.write(name, arguments) for name, arguments in calls]
        groups = texts if format.separator is None else [format.separator.join(texts)]
        return self.between.join(format.marker + format.before + group + format.after for group in groups)

    def spelled(self) -> str:
        """A text that holds each of the syntax's markers."""
        if self.response_field:
            return json.dumps(self.response_field, ensure_ascii=False).replace("\\", "")
        return " ".join(each.marker + each.write("", {"": ""}) + each.after for each in self.formats)

    def tags(self) -> list[str]:
        """The markers that are in brackets, such as `<tool_call>` and `[ARGS]`."""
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
_HERMES_BY_MISTAKE = _HERMES._replace(parse_only=True)
_XML = CallFormat("<tool_call>", "\n", "<function=NAME>\nARGUMENTS</function>", "\n</tool_call>", keyed=_QWEN_TAGS)


def _listed(marker: str, closing: str = "") -> CallFormat:
    return CallFormat(marker, "[", _OBJECT, "]" + closing, separator=", ")


HERMES = Syntax(
    (
        _HERMES,
        _HERMES._replace(separator="\n", parse_only=True),
        CallFormat("<tool_call>", "\n[", _OBJECT, "]\n</tool_call>", separator=", ", parse_only=True),
    )
)
_QWEN_XML = Syntax(
    (
        _XML,
        _XML._replace(separator="\n", parse_only=True),
        CallFormat("<function=", "", "NAME>\nARGUMENTS</function>", "\n</tool_call>", keyed=_QWEN_TAGS),
        CallFormat("<function=", "", "NAME>\nARGUMENTS</function>", keyed=_QWEN_TAGS),
        _HERMES_BY_MISTAKE,
    )
)
_MISTRAL_LIST = Syntax(
    (_listed("[TOOL_CALLS]"), CallFormat("[TOOL_CALLS]", "", _OBJECT, parse_only=True), _listed("")), between=""
)
_MISTRAL = Syntax(
    (
        CallFormat("[TOOL_CALLS]", "", "NAME[ARGS]ARGUMENTS"),
        CallFormat("[TOOL_CALLS]", "", "NAME[CALL_ID]ID[ARGS]ARGUMENTS"),
        CallFormat("[TOOL_CALLS]", "", "NAMEARGUMENTS", parse_only=True),
        _listed("[TOOL_CALLS]")._replace(parse_only=True),
    ),
    between="",
)
_GRANITE = Syntax(
    (
        _listed("<|tool_call|>"),
        CallFormat("<|tool_call|>", "", _OBJECT, parse_only=True),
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
        CallFormat("<|tool_call|>", "", _OBJECT, "<|/tool_call|>", parse_only=True),
        CallFormat("functools[", "", _OBJECT, "]", separator=", "),
        _HERMES,
        _listed(""),
    )
)
_OLMO = Syntax(
    (
        CallFormat("<function_calls>", "", "NAME(ARGUMENTS)", "</function_calls>", "\n", _KEYWORDS),
        CallFormat("<function_calls>", "", "NAME(ARGUMENTS)", "</function_calls>", ", ", _KEYWORDS, parse_only=True),
        CallFormat("<function_calls>", "[", "NAME(ARGUMENTS)", "]</function_calls>", ", ", _KEYWORDS, parse_only=True),
    )
)
_LLAMA = Syntax(
    (
        *(CallFormat(marker, "", call) for marker in ("", "<|python_tag|>") for call in _LLAMA_OBJECTS),
        CallFormat("<|python_tag|>", "[", _LLAMA_OBJECTS[0], "]", ", ", parse_only=True),
        *(CallFormat(marker, "[", "NAME(ARGUMENTS)", "]", ", ", _KEYWORDS) for marker in ("", "<|python_tag|>")),
        CallFormat("<|python_tag|>", "", "NAME.call(ARGUMENTS)", keyed=_KEYWORDS),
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
_GLM = Syntax(
    (CallFormat("<tool_call>", "", "NAME\nARGUMENTS", "</tool_call>", keyed=_GLM_TAGS), _HERMES_BY_MISTAKE),
    lead="\n",
    end_tokens=("<|user|>", "<|observation|>"),
)
_GLM_4_7 = Syntax(
    (CallFormat("<tool_call>", "", "NAMEARGUMENTS", "</tool_call>", keyed=_GLM_4_7_TAGS), _HERMES_BY_MISTAKE),
    between="",
    end_tokens=_GLM.end_tokens,
)
_INVOKE = '<invoke name="NAME">\nARGUMENTS</invoke>'
_MINIMAX = Syntax((CallFormat("<minimax:tool_call>", "\n", _INVOKE, "\n</minimax:tool_call>", "\n", _MINIMAX_TAGS),))
_GEMMA = Syntax(
    (CallFormat("<|tool_call>", "", "call:NAME{ARGUMENTS}", "<tool_call|>", keyed=_GEMMA_KEYS),),
    between="",
    end_tokens=("<turn|>", "<|tool_response>"),
)
_NEMOTRON = Syntax((_listed("<TOOLCALL>", "</TOOLCALL>"),))
# In harmony, a call is a message whose header names a function, before or after it names the channel.
_RECIPIENTS = " to=functions.", "<|channel|>commentary to=functions.", "<|channel|>analysis to=functions."
_HARMONY = Syntax(
    (
        CallFormat(_RECIPIENTS[0], "", "NAME<|channel|>commentary json<|message|>ARGUMENTS"),
        *(CallFormat(marker, "", "NAME <|constrain|>json<|message|>ARGUMENTS") for marker in _RECIPIENTS[1:]),
        *(
            CallFormat(marker, "", f"NAME{channel}{content_type}<|message|>ARGUMENTS", parse_only=True)
            for marker in _RECIPIENTS
            for channel in ("", "<|channel|>commentary", "<|channel|>analysis")
            for content_type in ("", " json", " code", " <|constrain|>json")
        ),
    ),
    between="<|end|><|start|>assistant",
    end_tokens=("<|call|>", "<|return|>"),
)
# A model has the syntax of the first of these markers that its chat template holds.
BY_TEMPLATE_MARKER = {
    "<function=": _QWEN_XML,
    "</arg_key><arg_value>": _GLM_4_7,
    "<arg_key>": _GLM,
    "<minimax:tool_call>": _MINIMAX,
    "<|tool_call>": _GEMMA,
    "<|channel|>commentary": _HARMONY,
    "<tool_call>": HERMES,
    "<TOOLCALL>": _NEMOTRON,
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
    return next((syntax for marker, syntax in BY_TEMPLATE_MARKER.items() if marker in chat_template), None)


def asked_for_hermes(own: Syntax | None) -> Syntax:
    """The syntax of a model whose prompt asks for Hermes' format. Such a model may still write its own."""
    own_formats = (each for each in (own.formats if own else ()) if each.keyed is None)
    return Syntax(tuple(dict.fromkeys((*HERMES.formats, *own_formats))))
