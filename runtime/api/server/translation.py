"""What the Responses and Messages APIs share in translating a call's body into a chat's."""

import itertools
from typing import Any

from runtime.api.server.openai.calls import Body, Call, parse_chat
from runtime.api.text.json_values import Json
from runtime.api.text.media import MEDIA_IN_A_MESSAGE, refuse_media
from runtime.api.text.messages import LITERAL, Message, checked_part
from runtime.checks import shown

# A reply of these APIs has no place for what these fields of a chat ask for.
_ONLY_IN_A_CHAT = ("logprobs", "top_logprobs", "prompt_logprobs", "return_token_ids")


def parse_as_chat(translated: Body, unread: Body) -> Call:
    """Parses the `translated` fields as a chat, with the `unread` ones, which a chat either takes or refuses."""
    translated = translated | {"n": 1, "separate_reasoning": True}
    for name, value in unread.items():
        contradicts_the_translation = translated.get(name) not in (None, value)
        asks_for_more = name in _ONLY_IN_A_CHAT and value
        if contradicts_the_translation or asks_for_more:
            raise ValueError(f"the parameter {shown(name)} is not supported here; /v1/chat/completions takes it")
    others = {name: value for name, value in unread.items() if name not in _ONLY_IN_A_CHAT}
    return parse_chat(translated | others)


def objects_in(value: Any, name: str) -> list[tuple[str, Json]]:
    """Pairs each object of a list with its name for errors, such as `tools[0]`. One that has media is refused."""
    if not isinstance(value, list):
        raise ValueError(f"{name} must be a list, not {shown(value)}")
    named = [(f"{name}[{index}]", each) for index, each in enumerate(value)]
    for where, each in named:
        if not isinstance(each, dict):
            raise ValueError(f"{where} must be an object, not {shown(each)}")
        refuse_media(each, where, MEDIA_IN_A_MESSAGE)
    return named


def text_field(fields: Json, name: str, where: str) -> str:
    if not isinstance(fields.get(name), str):
        raise ValueError(f"{where}.{name} must be text, not {shown(fields.get(name))}")
    return fields[name]


def text_parts(content: Any, where: str) -> list[Json]:
    """A text, or a list of parts that hold only text, as the parts of a chat's content."""
    if isinstance(content, str):
        content = [{"type": "text", "text": content}]
    if not isinstance(content, list):
        raise ValueError(f"{where} must be text or a list of parts, not {shown(content)}")
    for place, each in objects_in(content, where):
        checked_part(each, place)
    return content


def function_tool(tool: Json, schema_field: str) -> Json:
    """A function's definition in a chat's shape. `schema_field` is the API's name for its `parameters`."""
    sources = {"name": "name", "description": "description", "parameters": schema_field, "strict": "strict"}
    function = {name: tool[source] for name, source in sources.items() if tool.get(source) is not None}
    return {"type": "function", "function": function}


def role_of(message: Json, roles: tuple[str, ...], where: str) -> str:
    if (role := message.get("role")) not in roles:
        raise ValueError(f"{where}.role must be one of {', '.join(roles)}, not {shown(role)}")
    return str(role)


def call_message(call_id: str, name: str, arguments: Any) -> Message:
    call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "content": [], "tool_calls": [call]}


def result_message(call_id: str, content: list[Json]) -> Message:
    return {"role": "tool", "tool_call_id": call_id, "content": content}


def with_whole_turns(messages: list[Message]) -> list[Message]:
    """Joins each run of the assistant's messages, since a chat has a turn's reasoning, text and calls in one."""
    turns: list[Message] = []
    for is_assistant, group in itertools.groupby(messages, key=lambda message: message["role"] == "assistant"):
        run = list(group)
        turns += [_one_turn(run)] if is_assistant else run
    return turns


def _one_turn(messages: list[Message]) -> Message:
    content = [part for message in messages for part in message["content"]]
    calls = [call for message in messages for call in message.get("tool_calls", ())]
    # Reasoning and calls come apart from the text in these APIs, so the text needs none of the model's markers.
    return {"role": "assistant", "content": content, "tool_calls": calls, LITERAL: True}
