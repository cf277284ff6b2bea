"""Converts conversations and tools from the shapes in which data sets store them to OpenAI's."""

import json
import re
from contextlib import suppress
from typing import Any, TypeGuard

from runtime.api.text.json_values import Json
from runtime.api.text.media import MEDIA_IN_A_MESSAGE, refuse_media
from runtime.checks import shown

_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bing": "assistant",
    "bard": "assistant",
    "observation": "tool",
    "function_response": "tool",
}


def from_json_text(value: Any) -> Any:
    """The value that JSON text stands for, since data sets store ragged lists as text. Anything else is unchanged."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return json.loads(value) if value.strip() else None
    return value


def is_list_of_objects(value: Any) -> bool:
    """Whether this is a list of objects, or text that begins as one does. Damaged text is then refused later."""
    if isinstance(value, str):
        return re.match(r"\s*\[\s*\{", value) is not None
    return isinstance(value, list) and any(isinstance(item, dict) for item in value)


def _has_only_objects(value: Any) -> TypeGuard[list[Json]]:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def tools_of(value: Any) -> Any:
    """The tools with OpenAI's wrapper around each function, which ShareGPT leaves out."""

    def wrapped(tool: Any) -> Any:
        if not isinstance(tool, dict) or "name" not in tool or "function" in tool:
            return tool
        function = {name: item for name, item in tool.items() if name != "type"}
        return {"type": tool.get("type", "function"), "function": function}

    tools = from_json_text(value)
    return list(map(wrapped, tools)) if isinstance(tools, list) else tools


def _calls_in(content: Any, turn: int) -> list[Json]:
    """The calls of a `function_call` turn. Each id has nine characters, as Mistral's templates demand."""
    value = from_json_text(content)
    functions = value if isinstance(value, list) else [value]
    if not all(isinstance(function, dict) and "name" in function for function in functions):
        raise ValueError(f"a function_call turn must hold JSON with a name and arguments, not {shown(content)}")
    return [
        {"id": f"c{turn:05}{number:03}", "type": "function", "function": function}
        for number, function in enumerate(functions)
    ]


def _results_of(calls: list[Json], content: Any) -> list[Json]:
    """The tool messages of one turn. A list with an item for each of several calls answers them all."""
    items = from_json_text(content)
    answers_all = len(calls) > 1 and isinstance(items, list) and len(items) == len(calls)
    results = items if answers_all else [content]
    texts = [each if isinstance(each, str) else json.dumps(each, ensure_ascii=False) for each in results]
    return [
        {"role": "tool", "tool_call_id": call["id"], "name": call["function"]["name"], "content": text}
        for call, text in zip(calls, texts, strict=False)
    ]


def messages_of(turns: Any) -> Any:
    """Turns in ShareGPT's shape become messages. Anything else is left as it is, for the chat template to judge."""
    turns = from_json_text(turns)
    if not _has_only_objects(turns):
        return turns
    messages: list[Json] = []
    unanswered: list[Json] = []
    for number, turn in enumerate(turns):
        refuse_media(turn, f"messages[{number}]", MEDIA_IN_A_MESSAGE)
        if "from" in turn and "content" not in turn:
            turn = {"role": _ROLES.get(str(turn["from"]), turn["from"]), "content": turn.get("value")}
        if turn.get("role") == "function_call":
            unanswered = _calls_in(turn.get("content"), number)
            messages.append({"role": "assistant", "content": "", "tool_calls": unanswered})
        elif unanswered and turn.get("role") in ("tool", "observation"):
            results = _results_of(unanswered, turn.get("content"))
            messages += results
            unanswered = unanswered[len(results) :]
        else:
            messages.append(turn)
    return messages


def without_last_answer(conversation: Any) -> list[Json]:
    """The messages of a training example, up to the answer that the model is now asked for."""
    messages = messages_of(conversation)
    if not _has_only_objects(messages):
        raise ValueError(f"conversations must be a list of turns with from and value, not {shown(conversation)}")
    while messages and messages[-1].get("role") == "assistant":
        messages.pop()
    return messages


def with_system_message(messages: Any, content: Any) -> Any:
    """The messages with this system message first, unless they already begin with it."""
    message = {"role": "system", "content": content}
    return [message, *messages] if isinstance(messages, list) and messages[:1] != [message] else messages
