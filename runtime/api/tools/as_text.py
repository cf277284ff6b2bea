"""Writes tools, calls and results into the messages' text, for chat templates that would leave them out."""

import json

from runtime.api.tools.syntaxes import HERMES_FRAME, Frame
from runtime.api.tools.toolbox import Json

_INSTRUCTIONS = """You can call these functions:
<tools>
{tools}
</tools>
To call one, write this, with its name and its arguments as JSON:
{example}"""


def _joined(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def with_tools_as_text(messages: list[Json], tools: list[Json]) -> list[Json]:
    """They go into the first message, since not every template takes a system message."""
    listed = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
    example = HERMES_FRAME.write([("<function name>", {"<argument>": "<value>"})])
    instructions = _INSTRUCTIONS.format(tools=listed, example=example)
    first, *rest = messages
    texts = (first["content"], instructions) if first["role"] == "system" else (instructions, first["content"])
    return [first | {"content": _joined(*texts)}, *rest]


def with_calls_as_text(messages: list[Json], frame: Frame) -> list[Json]:
    def rewritten(message: Json) -> Json:
        calls = [(call["function"]["name"], call["function"]["arguments"]) for call in message["tool_calls"]]
        others = {name: value for name, value in message.items() if name != "tool_calls"}
        return others | {"content": _joined(message["content"], frame.write(calls))}

    return [rewritten(message) if "tool_calls" in message else message for message in messages]


def with_results_as_text(messages: list[Json]) -> list[Json]:
    """Results, and a user's words after them, make one user turn: some templates demand that turns alternate."""
    turns: list[Json] = []
    follows_result = False
    for message in messages:
        is_result = message["role"] == "tool"
        if is_result:
            message = {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
        if follows_result and message["role"] == "user":
            turns[-1] = message | {"content": _joined(turns[-1]["content"], message["content"])}
        else:
            turns.append(message)
        follows_result = is_result
    return turns
