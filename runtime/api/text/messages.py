"""Checks the messages that a client sends, and gives them one shape whichever API's they had.

In that shape `content` is a list of `text` and `thinking` parts, which holds any reasoning too, and a call's arguments
are an object. Other fields pass through to the template.
"""

import itertools
import json
import re
from typing import Any

from runtime.api.text.json_values import Json, check_nesting
from runtime.api.text.media import MEDIA_IN_A_MESSAGE, is_media_part, refuse_media
from runtime.api.text.tokenizer import check_unicode
from runtime.api.text.tools.toolset import MAX_TOOLS, function_of
from runtime.checks import check_list, shown

Message = dict[str, Any]
Part = dict[str, str]  # {"type": "text", "text": ...} or {"type": "thinking", "thinking": ...}

ROLES = ("system", "developer", "user", "assistant", "tool")
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
LITERAL = "literal_text"  # An assistant's message with this field spells no special token, like everyone else's.
_NEARER_ROLES = {"developer": "system", "function": "tool"}  # These apply if the template does not name the role.
# The types of content parts in clients' APIs, including those that are refused.
_PART_TYPE = re.compile(r"(input_|output_)?(text|image|audio|video|file)(_url)?|document|refusal|thinking|reasoning")


def part(text: str, kind: str = "text") -> Part:
    return {"type": kind, kind: text}


def text_message(role: str, text: str) -> Message:
    return {"role": role, "content": [part(text)]}


def text_of(content: list[Part], kind: str = "text") -> str:
    return "".join(each[kind] for each in content if each["type"] == kind)


def joined(*contents: list[Part]) -> list[Part]:
    """Several contents as one, with a blank line between their texts and between their reasoning."""
    parts: list[Part] = []
    earlier_kinds: set[str] = set()
    for content in contents:
        kinds = {each["type"] for each in content if each[each["type"]]}
        blank_lines = [part("\n\n", kind) for kind in sorted(kinds & earlier_kinds)]
        parts += [*blank_lines, *content]
        earlier_kinds |= kinds
    return parts


def merged(messages: list[Message]) -> Message:
    """One message with the contents of all, and the other fields of the last."""
    return messages[-1] | {"content": joined(*(message["content"] for message in messages))}


def checked_messages(messages: Any, named_roles: set[str]) -> list[Message]:
    """The messages in the one shape. `named_roles` has any unusual roles of the template, such as Llama 3's ipython."""
    if not isinstance(messages, list) or not messages:
        raise ValueError(f"messages must be a list of one or more messages, not {shown(messages)}")
    check_nesting(messages)
    checked = [_message(message, f"messages[{index}]", named_roles) for index, message in enumerate(messages)]
    return _with_results_in_order(checked)


def _with_results_in_order(messages: list[Message]) -> list[Message]:
    """Sorts tool results as their calls are. Most templates show no ids, so only its place ties a result to a call."""
    ordered: list[Message] = []
    for are_results, group in itertools.groupby(messages, key=lambda message: message["role"] == "tool"):
        run = list(group)
        ids = [call.get("id") for call in ordered[-1].get("tool_calls", ())] if ordered else []
        if are_results and all(result.get("tool_call_id") in ids for result in run):
            run.sort(key=lambda result: ids.index(result.get("tool_call_id")))
        ordered += run
    return ordered


def _message(message: Any, where: str, named_roles: set[str]) -> Message:
    if not isinstance(message, dict) or not isinstance(role := message.get("role"), str):
        raise ValueError(f"{where} must be an object with a role and content, not {shown(message)}")
    if role == "function" or role not in named_roles:  # In a template, "function" is a tool's key and no role.
        role = _NEARER_ROLES.get(role, role)
    if role not in ROLES and role not in named_roles:
        raise ValueError(f"{where} has the role {shown(role)}; it must be one of {', '.join(ROLES)}")
    refuse_media(message, where, MEDIA_IN_A_MESSAGE)

    others = {name: value for name, value in message.items() if name not in ("tool_calls", "function_call")}
    content = _content(message.get("content"), role, where)
    if role == "assistant":
        content = _with_reasoning_and_refusal(content, message, where)
    calls = list(check_list(f"{where}.tool_calls", message.get("tool_calls"), MAX_TOOLS))
    if message.get("function_call"):  # This is OpenAI's older field, for one call.
        calls.append({"function": message["function_call"]})
    checked_calls = {"tool_calls": [_call(call, f"{where}.tool_calls") for call in calls]} if calls else {}
    return others | {"role": role, "content": content} | checked_calls


def _content(content: Any, role: str, where: str) -> list[Part]:
    if content is None and role != "user":
        content = ""
    if any(map(is_media_part, content if isinstance(content, list) else [content])):
        raise ValueError(f"{where} has a content part that is not text: an image, audio or video")
    if role == "tool" and not (isinstance(content, str) or _are_parts(content)):
        content = _as_json(content, where)
    if isinstance(content, str):
        content = [content]
    if not isinstance(content, list):
        raise ValueError(f"the content of {where} must be text, not {shown(content)}")
    parts: list[Part] = []
    for each in content:
        new = checked_part(each, where)
        if parts and parts[-1]["type"] == new["type"]:
            parts.append(part("\n", new["type"]))
        parts.append(new)
    return parts


def _are_parts(content: Any) -> bool:
    """Whether a tool's result is content parts, as opposed to the value that the tool returned."""
    return isinstance(content, list) and all(
        isinstance(each, dict) and _PART_TYPE.fullmatch(str(each.get("type"))) for each in content
    )


def _as_json(result: Any, where: str) -> str:
    try:
        return json.dumps(result, ensure_ascii=False)
    except TypeError:
        raise ValueError(f"the content of {where} must be text or JSON, not {shown(result)}") from None


def checked_part(given: Any, where: str) -> Part:
    match given:
        case str() as text:
            kind = "text"
        case {"type": "text" | "input_text" | "output_text", "text": str() as text}:
            kind = "text"
        case {"type": "refusal", "refusal": str() as text}:
            kind = "text"
        case {"type": "thinking", "thinking": str() as text} | {"type": "reasoning", "text": str() as text}:
            kind = "thinking"
        case {"type": "thinking", "thinking": list() as chunks}:  # Mistral's API writes reasoning as a list.
            kind, text = "thinking", text_of([checked_part(chunk, where) for chunk in chunks])
        case _:
            raise ValueError(f"{where} has a content part that is not text: {shown(given)}")
    if isinstance(given, dict):
        refuse_media(given, f"a content part of {where}", MEDIA_IN_A_MESSAGE)
    check_unicode(text)
    return part(text, kind)


def _with_reasoning_and_refusal(content: list[Part], message: Message, where: str) -> list[Part]:
    for name in (*REASONING_FIELDS, "refusal"):
        if not isinstance(message.get(name), str | None):
            raise ValueError(f"the {name} of {where} must be text, not {shown(message[name])}")
    reasoning = next(filter(None, map(message.get, REASONING_FIELDS)), None)
    if reasoning and not text_of(content, "thinking"):
        content = [part(reasoning, "thinking"), *content]
    return joined(content, [part(message.get("refusal") or "")])


def _call(call: Any, where: str) -> Json:
    function = function_of(call, f"each of {where}")
    arguments = function.get("arguments")
    try:
        arguments = json.loads(arguments.strip() or "null") if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError) as error:
        raise ValueError(f"the arguments in {where} are not valid JSON: {error}") from None
    check_nesting(arguments)
    if not isinstance(arguments, dict | None):
        raise ValueError(f"the arguments in {where} must be an object, not {shown(arguments)}")
    return call | {"type": "function", "function": function | {"arguments": arguments or {}}}
