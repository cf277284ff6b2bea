"""Translates the body of a call to `/v1/messages` into a chat's."""

from typing import Any

from runtime.api.frontend import Frontend
from runtime.api.server.anthropic.replies import NO_THREADS
from runtime.api.server.failures import Failure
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
from runtime.api.text.reasoning_effort import check_effort, variables_for
from runtime.checks import check_flag, check_integer, shown

_ROLES = ("user", "assistant", "system")
# These fields say where or how fast to serve a call, or let the server shorten a history, which it never does.
_WITHOUT_EFFECT = ("cache_control", "service_tier", "speed", "inference_geo", "diagnostics", "context_management")
_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_THINKING_TYPES = ("enabled", "adaptive", "disabled")
_LEAST_BUDGETS = {"high": 16384, "medium": 4096, "low": 0}  # A budget of tokens for thinking stands for an effort.


def parse_messages(body: Any) -> Call:
    unread = fields_of(body)
    if "max_tokens" not in unread:
        raise ValueError("max_tokens is missing")
    return _parse(unread)


def count_tokens(frontend: Frontend, unread: Body) -> Json:
    """Answers a call to `/v1/messages/count_tokens`."""
    call = _parse(unread)
    constrained = "structured_outputs" in call.sampling
    return {"input_tokens": len(frontend.intake.tokenise(call.prompts[0], constrained).tokens)}


def _parse(unread: Body) -> Call:
    if "thread" in unread:
        raise Failure(400, "thread is not supported, since this server stores nothing; send every message", NO_THREADS)
    output_config = set_fields("output_config", unread.pop("output_config", {}), ("format", "effort"))
    messages = _system(unread) + _messages(unread)
    chat = {
        "messages": messages,
        "tools": [_function(tool, where) for where, tool in objects_in(unread.pop("tools", []), "tools")],
        **_tool_choice(unread.pop("tool_choice", {"type": "auto"})),
        "response_format": _response_format(unread, output_config),
        "stop": unread.pop("stop_sequences", None),
        "chat_template_kwargs": _template_variables(unread, output_config.get("effort")),
    }
    ends_with_a_prefill = messages[-1]["role"] == "assistant" and not messages[-1]["tool_calls"]
    if ends_with_a_prefill:
        chat["continue_final_message"] = True
    return parse_as_chat(chat, {name: value for name, value in unread.items() if name not in _WITHOUT_EFFECT})


def _system(unread: Body) -> list[Message]:
    system = unread.pop("system", "")
    return [] if system in ("", []) else [{"role": "system", "content": text_parts(system, "system")}]


def _messages(unread: Body) -> list[Message]:
    given = unread.pop("messages", None)
    messages: list[Message] = []
    for where, message in objects_in(given, "messages"):
        messages += _turn(message, where)
    if not messages:
        raise ValueError(f"messages must be a list of one or more messages, not {shown(given)}")
    return with_whole_turns(messages)


def _turn(message: Json, where: str) -> list[Message]:
    """The chat's messages for one message. Each tool result becomes a message, and they precede the user's words."""
    role = role_of(message, _ROLES, where)
    content = message.get("content")
    if role == "system" or not isinstance(content, list) or not content:
        return [{"role": role, "content": text_parts(content, f"{where}.content")}]
    blocks = objects_in(content, f"{where}.content")
    if role == "assistant":
        return [_from_the_assistant(block, place) for place, block in blocks]
    results = [_result(block, place) for place, block in blocks if block.get("type") == "tool_result"]
    words = [_text(block, place) for place, block in blocks if block.get("type") != "tool_result"]
    return results + ([{"role": "user", "content": words}] if words else [])


def _text(block: Json, where: str) -> Json:
    if block.get("type") != "text":
        kind = shown(block.get("type"))
        raise ValueError(f"{where} has the type {kind}, which is not supported there; the model takes only text")
    return part(text_field(block, "text", where))


def _from_the_assistant(block: Json, where: str) -> Message:
    match block.get("type"):
        case "tool_use":
            return call_message(text_field(block, "id", where), text_field(block, "name", where), block.get("input"))
        case "thinking":
            content = [part(text_field(block, "thinking", where), "thinking")]
        case "redacted_thinking":  # Only the server that encrypted this block can read it.
            content = []
        case _:
            content = [_text(block, where)]
    return {"role": "assistant", "content": content}


def _result(block: Json, where: str) -> Message:
    """A tool's result. Chat templates have no field for a tool's failure, so the text says that it failed."""
    content = text_parts("" if block.get("content") is None else block["content"], f"{where}.content")
    has_failed = check_flag(f"{where}.is_error", block.get("is_error") or False) or block.get("status") == "failed"
    if has_failed:
        content = [part("Error:"), *content]
    return result_message(text_field(block, "tool_use_id", where), content)


def _function(tool: Json, where: str) -> Json:
    if tool.get("type") not in (None, "custom"):
        raise ValueError(f"{where} has the type {shown(tool['type'])}, and only custom tools are supported")
    return function_tool(tool, "input_schema")


def _tool_choice(given: Any) -> Body:
    """A chat's `tool_choice` and `parallel_tool_calls`."""
    fields = set_fields("tool_choice", given, ("type", "name", "disable_parallel_tool_use"))
    kind = text_field(fields, "type", "tool_choice")
    named = {"type": "function", "function": {"name": fields.get("name")}}
    choices = {**_TOOL_CHOICES, "tool": named}
    if kind not in choices:
        raise ValueError(f"tool_choice.type must be one of {', '.join(choices)}, not {shown(kind)}")
    one_call = check_flag("disable_parallel_tool_use", fields.get("disable_parallel_tool_use", False))
    return {"tool_choice": choices[kind], "parallel_tool_calls": not one_call}


def _response_format(unread: Body, output_config: Json) -> Json | None:
    """The schema of the answer. `output_format` is the earlier name of `output_config.format`."""
    if "output_format" in unread and "format" in output_config:
        raise ValueError("output_format and output_config.format are both given; give only one")
    given = output_config.get("format", unread.pop("output_format", None))
    if given is None:
        return None
    fields = set_fields("output_config.format", given, ("type", "schema"))
    if fields.get("type") != "json_schema" or "schema" not in fields:
        raise ValueError(f"output_config.format needs the type json_schema and a schema, not {shown(given)}")
    return fields


def _template_variables(unread: Body, effort: Any) -> Any:
    """The chat template's variables for `thinking` and the effort. The call's own variables override them."""
    variables = {} if effort is None else {"reasoning_effort": check_effort("output_config.effort", effort)}
    if "thinking" in unread:
        variables = _thinking_variables(unread.pop("thinking")) | variables
    own = unread.pop("chat_template_kwargs", {})
    return variables | own if isinstance(own, dict) else own


def _thinking_variables(given: Any) -> Json:
    thinking = set_fields("thinking", given, ("type", "budget_tokens", "display"))
    if (kind := thinking.get("type")) not in _THINKING_TYPES:
        raise ValueError(f"thinking.type must be one of {', '.join(_THINKING_TYPES)}, not {shown(kind)}")
    if kind == "disabled":  # The level "none" is left out, since a model that always reasons has no such level.
        return {name: value for name, value in variables_for("none").items() if name != "reasoning_effort"}
    budget = check_integer("thinking.budget_tokens", thinking.get("budget_tokens", _LEAST_BUDGETS["high"]), 0)
    return variables_for(next(effort for effort, least in _LEAST_BUDGETS.items() if budget >= least))
