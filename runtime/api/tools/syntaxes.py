"""The ways in which models write tool calls. Each is read by a field of one of transformers' response templates."""

import json
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from runtime.api.tools.toolbox import Json

Call = tuple[str, Json]  # a name and its arguments


class Frame(NamedTuple):
    """The text around calls whose arguments are JSON. It lets us write them, and hold them to a schema.

    marker + opening + call + separator + call ... + closing, where a call is `call` with its name and arguments.
    """

    marker: str
    opening: str
    call: str  # "NAME" and then "ARGUMENTS" stand in it
    separator: str | None  # None if a reply has only one call
    closing: str

    def around_arguments(self, name: str) -> tuple[str, str]:
        before, _, after = self.call.rpartition("ARGUMENTS")
        return before.replace("NAME", name), after

    def write(self, calls: Iterable[Call]) -> str:
        each = [
            json.dumps(arguments, ensure_ascii=False).join(self.around_arguments(name)) for name, arguments in calls
        ]
        separator = "\n" + self.marker if self.separator is None else self.separator
        return self.marker + self.opening + separator.join(each) + self.closing


class Syntax(NamedTuple):
    field: Json  # the response template's `tool_calls`
    frame: Frame | None = None
    region: Json | None = None  # the markers around several of the field's calls, if it has any
    body: str | None = (
        None  # a pattern for a whole region, where the field's parser would pass over what is no argument
    )

    @property
    def markers(self) -> tuple[str, str | None]:
        """Patterns for the two ends of a region. Without the second, it runs to the end of the reply."""
        anchors = self.region or self.field
        return _pattern(anchors, "open") or "", _pattern(anchors, "close")

    def read(self, text: str, tools: list[Json] | None = None) -> list[Call]:
        """The calls in one region, markers included. Raises ValueError if it does not hold any."""
        import regex
        from transformers.utils.chat_parsing import parse_response

        if self.body and not regex.fullmatch(self.body, text, regex.DOTALL):
            raise ValueError("not a call")
        template = {"start_anchor_pattern": r"\A", "fields": {"calls": self.field}}
        typed_by = None if self.field.get("content") == "json" else tools  # other forms give only text
        try:
            calls = list(map(_call_of, _flat(parse_response(text, template, prefix="", tools=typed_by)["calls"])))
        except (KeyError, TypeError, AttributeError, RecursionError) as error:
            raise ValueError(f"not a call: {error!r}") from error
        if not calls:
            raise ValueError("no call")
        return calls


def _pattern(field: Json, anchor: str) -> str | None:
    literals = [field[anchor]] if isinstance(field.get(anchor), str) else field.get(anchor, ())
    return "|".join(map(re.escape, sorted(literals, key=len, reverse=True))) or field.get(f"{anchor}_pattern")


def _sparing_strings(field: Json) -> Json:
    """The same field, but a closing marker within a JSON string is part of that string."""
    if field.get("content") != "json" or not (closing := _pattern(field, "close")):
        return field
    others = {name: value for name, value in field.items() if name != "close"}
    return others | {"close_pattern": f"{_SKIPPED_STRING}|{closing}"}


def _flat(value: Any) -> list[Any]:
    return [item for each in value for item in _flat(each)] if isinstance(value, list) else [value]


def _call_of(parsed: Json) -> Call:
    function = parsed.get("function", parsed)
    name = function["name"]
    arguments = function.get("arguments", function.get("parameters")) or {}
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    if not (isinstance(name, str) and isinstance(arguments, dict)):
        raise TypeError("a call is a name and an object")
    return name, arguments


_JSON_CALL = '{"name": "NAME", "arguments": ARGUMENTS}'
_NAMED = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
_JSON_STRING = r'"(?:\\.|[^"\\\n])*+"'
_SKIPPED_STRING = r'"(?:\\.|[^"\\\n])*+(?:"|\\?\Z)(*SKIP)(*FAIL)'  # or as much of one as has come
_JSON_VALUE = rf"""(?P<any>{_JSON_STRING}|[\[{{](?:[\s,:]|(?&any))*+[\]}}]|[^\s,:"\[\]{{}}()]++)"""


def _listed_after(marker: str) -> Syntax:
    return Syntax({"open": marker, "content": "json"}, Frame(marker, "[", _JSON_CALL, ", ", "]"))


HERMES_FRAME = Frame("<tool_call>", "\n", _JSON_CALL, "\n</tool_call>\n<tool_call>\n", "\n</tool_call>")
HERMES = Syntax(_sparing_strings({"open": "<tool_call>", "close": "</tool_call>", "content": "json"}), HERMES_FRAME)
_QWEN_XML = Syntax(
    {
        "open_pattern": r"<tool_call>\s*<function=(?P<name>[^>\n]+)>",
        "close_pattern": r"</function>\s*</tool_call>",
        "content": "xml-inline",
        "content_args": {"tag_pattern": r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>"},
        "transform": _NAMED,
    },
    body=r"<tool_call>\s*<function=[^>]+>\s*(?><parameter=[^>\n]+>.*?</parameter>\s*)*</function>\s*(?:</tool_call>)?",
)
_MISTRAL_ARGS = Syntax(
    _sparing_strings(
        {
            "open_pattern": r"\[TOOL_CALLS\](?P<name>[^\[{]+)(?:\[CALL_ID\]\w*)?\[ARGS\]",
            "close_pattern": r"(?=\[TOOL_CALLS\])",
            "content": "json",
            "transform": _NAMED,
        }
    ),
    Frame("[TOOL_CALLS]", "", "NAME[ARGS]ARGUMENTS", "[TOOL_CALLS]", ""),
)
_OLMO_PYTHON = Syntax(  # one call a line, as name(key=JSON, ...)
    {
        "open_pattern": r"(?P<name>[\w.-]+)\(",
        "close_pattern": rf"{_SKIPPED_STRING}|\)",
        "repeats": True,
        "content": "xml-inline",
        "content_args": {"tag_pattern": rf"(?P<key>\w+)=(?P<value>{_JSON_VALUE})", "value_parser": {"name": "json"}},
        "transform": _NAMED,
    },
    region={"open": "<function_calls>", "close": "</function_calls>"},
    body=rf"<function_calls>\s*(?>[\w.-]+\((?>\w+={_JSON_VALUE}[,\s]*)*\)\s*)+(?:</function_calls>)?",
)
_LLAMA = Syntax(
    {"open_pattern": r'(?=\{"(?:name|type)": )', "content": "json"},
    Frame('{"name": ', "", '"NAME", "parameters": ARGUMENTS}', None, ""),
)
# The first whose sign is in a chat template is its model's.
_BY_SIGN = {
    "<function=": _QWEN_XML,
    "<tool_call>": HERMES,
    "[ARGS]": _MISTRAL_ARGS,
    "[TOOL_CALLS]": _listed_after("[TOOL_CALLS]"),
    "<|tool_call|>": _listed_after("<|tool_call|>"),
    "<function_calls>": _OLMO_PYTHON,
    "ipython": _LLAMA,
}


def syntax_in(chat_template: str) -> Syntax | None:
    return next((syntax for sign, syntax in _BY_SIGN.items() if sign in chat_template), None)


def syntax_of_field(field: Json) -> Syntax:
    """For a checkpoint's own response template. It has a frame if it reads what one of ours writes."""
    shipped = Syntax(_sparing_strings(field))
    sample = [("name", {"key": "value"})]
    for frame in filter(None, (syntax.frame for syntax in _BY_SIGN.values())):
        try:
            if shipped.read(frame.write(sample)) == sample:
                return shipped._replace(frame=frame)
        except ValueError:
            continue
    return shipped
