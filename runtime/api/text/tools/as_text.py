"""Writes tools, calls and results into the messages' text, for chat templates that would leave them out."""

import json

from runtime.api.text.json_values import Json
from runtime.api.text.messages import Message, joined, merged, part, text_message, text_of
from runtime.api.text.tools.syntaxes import HERMES, Syntax

_INSTRUCTIONS = """You can call these functions:
<tools>
{tools}
</tools>
To call one, write this, with its name and its arguments as JSON:
{example}"""


def with_tools_as_text(messages: list[Message], tools: list[Json]) -> list[Message]:
    """Describes the tools in the first message, and asks for calls in Hermes' format."""
    listed = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
    example = HERMES.write([("<function name>", {"<argument>": "<value>"})])
    instructions = [part(_INSTRUCTIONS.format(tools=listed, example=example))]
    first, *rest = messages if messages[0]["role"] in ("system", "user") else [text_message("user", ""), *messages]
    contents = (first["content"], instructions) if first["role"] == "system" else (instructions, first["content"])
    return [first | {"content": joined(*contents)}, *rest]


def with_calls_as_text(messages: list[Message], syntax: Syntax) -> list[Message]:
    def rewritten(message: Message) -> Message:
        calls = [(call["function"]["name"], call["function"]["arguments"]) for call in message["tool_calls"]]
        others = {name: value for name, value in message.items() if name != "tool_calls"}
        return others | {"content": joined(message["content"], [part(syntax.write(calls))])}

    return [rewritten(message) if "tool_calls" in message else message for message in messages]


def with_results_as_text(messages: list[Message]) -> list[Message]:
    """Turns each run of tool results, with any user's message that follows it, into one user's message."""
    turns: list[Message] = []
    results: list[Message] = []
    for message in messages:
        if message["role"] == "tool":
            results.append(text_message("user", f"<tool_response>\n{text_of(message['content'])}\n</tool_response>"))
            continue
        if results and message["role"] == "user":
            message = merged([*results, message])
        elif results:
            turns.append(merged(results))
        turns.append(message)
        results = []
    return [*turns, merged(results)] if results else turns
