"""Translates the body of a call to `/v1/responses` into a chat's."""

from typing import Any

from runtime.api.server.openai.calls import Body, Call, fields_of, set_fields
from runtime.api.server.translation import (
    call_message,
    function_tool,
    objects_in,
    parse_as_chat,
    result_message,
    role_of,
    text_field,
    text_parts,
    with_whole_turns,
)
from runtime.api.text.json_values import Json
from runtime.api.text.messages import Message, part
from runtime.checks import check_integer, check_list, shown

_ROLES = ("system", "developer", "user", "assistant")
_NEEDS_STORAGE = ("previous_response_id", "conversation", "background", "prompt")
# These fields label a call, limit hosted tools, or let the server shorten a history, which it never does.
_WITHOUT_EFFECT = ("client_metadata", "max_tool_calls", "truncation", "context_management")
_MAX_INCLUDED = 64
# A reply repeats these settings of its call, and has these values for the ones that the call left out.
_REPEATED: Json = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "reasoning": None,
    "temperature": None,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "top_p": None,
}


def parse_responses(body: Any) -> Call:
    unread = fields_of(body)
    repeated = {name: unread.get(name, default) for name, default in _REPEATED.items()}
    _refuse_what_cannot_be_honoured(unread)
    text = set_fields("text", unread.pop("text", {}), ("format", "verbosity"))
    reasoning_fields = "effort", "summary", "generate_summary", "context"
    reasoning = set_fields("reasoning", unread.pop("reasoning", {}), reasoning_fields)
    chat = {
        "messages": _instructions(unread) + _input(unread),
        "tools": _functions(unread.pop("tools", []), "tools"),
        "tool_choice": _tool_choice(unread.pop("tool_choice", None)),
        "response_format": text.get("format"),
        "verbosity": text.get("verbosity"),
        "reasoning_effort": reasoning.get("effort"),
    }
    if "max_output_tokens" in unread:
        chat["max_tokens"] = check_integer("max_output_tokens", unread.pop("max_output_tokens"), 1)
    call = parse_as_chat(chat, {name: value for name, value in unread.items() if name not in _WITHOUT_EFFECT})
    call.repeated = repeated
    return call


def _refuse_what_cannot_be_honoured(unread: Body) -> None:
    for name in _NEEDS_STORAGE:
        if unread.pop(name, None):
            raise ValueError(f"{name} is not supported, since this server stores nothing; send the whole input")
    if "message.output_text.logprobs" in check_list("include", unread.pop("include", None), _MAX_INCLUDED):
        raise ValueError("include cannot have message.output_text.logprobs; /v1/chat/completions gives logprobs")


def _instructions(unread: Body) -> list[Message]:
    instructions = unread.pop("instructions", "")
    return [] if instructions == "" else [{"role": "system", "content": text_parts(instructions, "instructions")}]


def _input(unread: Body) -> list[Message]:
    items = unread.pop("input", None)
    if isinstance(items, str):
        return [{"role": "user", "content": items}]
    if not isinstance(items, list) or not items:
        raise ValueError(f"input must be text or a list of one or more items, not {shown(items)}")
    messages = [message for where, item in objects_in(items, "input") if (message := _message(item, where))]
    return with_whole_turns(messages)


def _message(item: Json, where: str) -> Message | None:
    """The chat's message for an item of the input, or None if the item holds nothing that the model can read."""
    match item.get("type") or "message":
        case "message":
            role = role_of(item, _ROLES, where)
            return {"role": role, "content": text_parts(item.get("content"), f"{where}.content")}
        case "reasoning":
            return _reasoning(item, where)
        case "function_call":
            return call_message(*(text_field(item, name, where) for name in ("call_id", "name", "arguments")))
        case "function_call_output":
            return result_message(text_field(item, "call_id", where), text_parts(item.get("output"), f"{where}.output"))
    raise ValueError(
        f"{where} has the type {shown(item['type'])}, and only message, reasoning, function_call and "
        "function_call_output are supported"
    )


def _reasoning(item: Json, where: str) -> Message | None:
    """An earlier turn's reasoning, or failing that its summary. Only its own server can read `encrypted_content`."""
    name = "content" if item.get("content") else "summary"
    parts = objects_in(item.get(name) or [], f"{where}.{name}")
    content = [part(text_field(each, "text", place), "thinking") for place, each in parts]
    return {"role": "assistant", "content": content} if content else None


def _functions(tools: Any, name: str) -> list[Json]:
    return [_function(tool, where) for where, tool in objects_in(tools, name)]


def _function(tool: Json, where: str) -> Json:
    if tool.get("type") != "function":
        raise ValueError(f"{where} has the type {shown(tool.get('type'))}, and only function tools are supported")
    return function_tool(tool, "parameters")


def _tool_choice(choice: Any) -> Any:
    if not isinstance(choice, dict):
        return choice
    if choice.get("type") != "allowed_tools":
        return _function(choice, "tool_choice")
    allowed = {"mode": choice.get("mode"), "tools": _functions(choice.get("tools"), "tool_choice.tools")}
    return {"type": "allowed_tools", "allowed_tools": allowed}
