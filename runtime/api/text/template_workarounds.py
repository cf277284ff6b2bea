"""Rewrites a conversation for a chat template that would refuse it, or leave some of it out.

Each workaround comes with a sample conversation. A template needs the workaround if it loses a part of that sample, and
loses none once the workaround has rewritten the sample. A turn that is shown out of order counts as lost.
So whatever a template can take reaches it unchanged.
"""

import itertools
import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from runtime.api.text.json_values import Json
from runtime.api.text.messages import REASONING_FIELDS, Message, joined, merged, part, text_message, text_of
from runtime.api.text.tools.as_text import with_results_as_text

_FILLER = "..."  # The text of a turn that a template demands and the conversation lacks.
_PRINTED_PART = re.compile("['\"]thinking['\"]")  # A template that takes only strings prints a part's keys.
_PROBE = re.compile(r"probe\d+")  # Every word of this form in a sample must reach the prompt.


class Conversation(NamedTuple):
    messages: list[Message]
    tools: list[Json] | None = None
    variables: Json = {}  # noqa: RUF012 (never changed). The template's other variables.


Workaround = Callable[[Conversation], Conversation]
Render = Callable[[Conversation], str]  # A template's refusal is a ValueError.


def _is_system(message: Message) -> bool:
    return message["role"] == "system"


def _with_a_list_of_tools(chat: Conversation) -> Conversation:
    return chat._replace(tools=chat.tools or [])


def _with_whole_definitions(chat: Conversation) -> Conversation:
    def whole(function: Json) -> Json:
        parameters = function.get("parameters") or {"type": "object"}
        if isinstance(parameters, dict) and "properties" not in parameters:
            parameters = parameters | {"properties": {}}
        return function | {"description": function.get("description") or "", "parameters": parameters}

    tools = chat.tools and [tool | {"function": whole(tool["function"])} for tool in chat.tools]
    return chat._replace(tools=tools)


def _with_each_schema(chat: Conversation, rewrite: Callable[[Json], Json]) -> Conversation:
    def rewritten(value: Any) -> Any:
        return rewrite({key: rewritten(member) for key, member in value.items()}) if isinstance(value, dict) else value

    return chat._replace(tools=chat.tools and list(map(rewritten, chat.tools)))


def _with_no_list_of_types(chat: Conversation) -> Conversation:
    """Hermes 3's template recurses for ever on a type that is a list with "null". `anyOf` says the same."""

    def as_a_union(schema: Json) -> Json:
        if isinstance(schema.get("type"), list) and "null" in schema["type"] and "anyOf" not in schema:
            schema["anyOf"] = [{"type": name} for name in schema.pop("type")]
        return schema

    return _with_each_schema(chat, as_a_union)


def _with_defaults_as_text(chat: Conversation) -> Conversation:
    """gpt-oss's template joins the default of an `enum` or a `oneOf` to a text, and so takes only a string there."""

    def with_text(schema: Json) -> Json:
        is_a_choice = isinstance(schema.get("enum") or schema.get("oneOf"), list)
        if is_a_choice and not isinstance(schema.get("default", ""), str):
            schema["default"] = json.dumps(schema["default"], ensure_ascii=False)
        return schema

    return _with_each_schema(chat, with_text)


def _with_tools_in_the_system_message(chat: Conversation) -> Conversation:
    """Puts the tools, as JSON text, in the system message's field `tools`, where Phi-4-mini's template reads them."""
    if not chat.tools:
        return chat
    first, *rest = chat.messages if _is_system(chat.messages[0]) else [text_message("system", ""), *chat.messages]
    functions = json.dumps([tool["function"] for tool in chat.tools], ensure_ascii=False)
    return chat._replace(messages=[first | {"tools": functions}, *rest])


def _with_leading_systems_merged(chat: Conversation) -> Conversation:
    systems = list(itertools.takewhile(_is_system, chat.messages))
    return chat._replace(messages=[merged(systems), *chat.messages[len(systems) :]]) if systems else chat


def _with_one_system_message(chat: Conversation) -> Conversation:
    systems_first = sorted(chat.messages, key=_is_system, reverse=True)
    return _with_leading_systems_merged(chat._replace(messages=systems_first))


def _with_no_system_message(chat: Conversation) -> Conversation:
    """Moves the text of the system messages to the start of the first user's message."""
    first, *rest = _with_one_system_message(chat).messages
    if not _is_system(first):
        return chat
    if rest and rest[0]["role"] == "user":
        first = merged([first, rest.pop(0)])
    return chat._replace(messages=[first | {"role": "user"}, *rest])


def _with_no_system_message_unless_a_user_is_last(chat: Conversation) -> Conversation:
    """Mistral NeMo's template shows the system message only within a user's message that comes last."""
    return chat if chat.messages[-1]["role"] == "user" else _with_no_system_message(chat)


def _with_no_developer(chat: Conversation) -> Conversation:
    """gpt-oss's template names the developer, but shows only one message from the developer or the system."""
    if not any(each["role"] == "developer" for each in chat.messages):
        return chat
    messages = [each | {"role": "system"} if each["role"] == "developer" else each for each in chat.messages]
    return _with_one_system_message(chat._replace(messages=messages))


def _with_a_user_first(chat: Conversation) -> Conversation:
    systems = list(itertools.takewhile(_is_system, chat.messages))
    rest = chat.messages[len(systems) :]
    if not rest or rest[0]["role"] == "user":
        return chat
    return chat._replace(messages=[*systems, text_message("user", _FILLER), *rest])


def _with_a_user(chat: Conversation) -> Conversation:
    if all(map(_is_system, chat.messages)):
        return chat._replace(messages=[*chat.messages, text_message("user", _FILLER)])
    return chat if any(each["role"] == "user" for each in chat.messages) else _with_a_user_first(chat)


def _with_no_empty_reply(chat: Conversation) -> Conversation:
    def is_empty(message: Message) -> bool:
        is_continued = chat.variables.get("continue_final_message") and message is chat.messages[-1]
        has_words = text_of(message["content"]) or text_of(message["content"], "thinking")
        return message["role"] == "assistant" and not (has_words or "tool_calls" in message or is_continued)

    messages = [text_message("assistant", _FILLER) if is_empty(each) else each for each in chat.messages]
    return chat._replace(messages=messages)


def _with_alternating_turns(chat: Conversation) -> Conversation:
    """Makes users and assistants take turns, starting with a user. Calls and their results do not count as turns."""

    def speaker(message: Message) -> str | None:
        return message["role"] if message["role"] in ("user", "assistant") and "tool_calls" not in message else None

    turns: list[Message] = []
    last_speaker = "assistant"
    for role, run in itertools.groupby(chat.messages, key=speaker):
        if role == last_speaker:
            turns.append(text_message("user" if role == "assistant" else "assistant", _FILLER))
        messages = list(run)
        turns += [merged(messages)] if role else messages
        last_speaker = role or last_speaker
    return chat._replace(messages=turns)


def _with_results_as_text(chat: Conversation) -> Conversation:
    return chat._replace(messages=with_results_as_text(chat.messages))


def _with_stray_results_as_text(chat: Conversation) -> Conversation:
    """Rewrites the results only if one follows no call. Some templates take a result's name from its call."""
    pairs = itertools.pairwise([text_message("user", ""), *chat.messages])
    before_results = (before for before, message in pairs if message["role"] == "tool")
    has_stray = any(before["role"] != "tool" and "tool_calls" not in before for before in before_results)
    return _with_results_as_text(chat) if has_stray else chat


def _with_text_beside_calls_as_reasoning(chat: Conversation) -> Conversation:
    """gpt-oss's template refuses such text beside reasoning. Gemma 4's puts it after the results, and ends the turn."""

    def rewritten(message: Message) -> Message:
        reasoning, text = (text_of(message["content"], kind) for kind in ("thinking", "text"))
        return message | {"content": joined([part(reasoning, "thinking")], [part(text, "thinking")])}

    return chat._replace(messages=[rewritten(each) if "tool_calls" in each else each for each in chat.messages])


def _with_numbered_ids(chat: Conversation) -> Conversation:
    """Gives each call an id of nine letters and digits, as Mistral's templates demand, and each result a name.

    A result whose id is not a call's belongs to the first call that has none yet.
    """
    ids = (f"call{number:05}" for number in itertools.count())
    unanswered: list[tuple[object, Json]] = []  # Each entry is a call's original id, and the renumbered call.
    messages = []
    for message in chat.messages:
        if "tool_calls" in message:
            unanswered = [(call.get("id"), call | {"id": next(ids)}) for call in message["tool_calls"]]
            message = message | {"tool_calls": [call for _, call in unanswered]}
        elif message["role"] == "tool" and unanswered:
            original_ids = [original_id for original_id, _ in unanswered]
            own_id = message.get("tool_call_id")
            _, call = unanswered.pop(original_ids.index(own_id) if own_id in original_ids else 0)
            message = message | {"tool_call_id": call["id"], "name": message.get("name") or call["function"]["name"]}
        elif message["role"] == "tool":
            message = message | {"tool_call_id": next(ids), "name": message.get("name") or ""}
        messages.append(message)
    return chat._replace(messages=messages)


def _with_numbered_ids_unless_all_fit(chat: Conversation) -> Conversation:
    calls = [call for message in chat.messages for call in message.get("tool_calls", ())]
    results = [message for message in chat.messages if message["role"] == "tool"]
    ids = [call.get("id") for call in calls] + [result.get("tool_call_id") for result in results]
    all_fit = all(isinstance(each, str) and re.fullmatch("[A-Za-z0-9]{9}", each) for each in ids)
    return chat if all_fit else _with_numbered_ids(chat)


def _with_one_call_a_turn(chat: Conversation) -> Conversation:
    """Gives each call a turn of its own, followed by its result."""
    turns: list[list[Message]] = []
    turn_of: dict[str, list[Message]] = {}  # The keys are the calls' ids.
    for message in _with_numbered_ids(chat).messages:
        if message["role"] == "tool" and message["tool_call_id"] in turn_of:
            turn_of[message["tool_call_id"]].append(message)
        elif "tool_calls" not in message:
            turns.append([message])
        for index, call in enumerate(message.get("tool_calls", ())):
            turn_of[call["id"]] = [(text_message("assistant", "") if index else message) | {"tool_calls": [call]}]
            turns.append(turn_of[call["id"]])
    return chat._replace(messages=list(itertools.chain(*turns)))


def _tools(properties: Json) -> list[Json]:
    function = {"name": "probe6", "description": "", "parameters": {"type": "object", "properties": properties}}
    return [{"type": "function", "function": function}]


def _call(name: str, call_id: str | None) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": {}}}


def _calls_and_results(*call_ids: str | None) -> list[Message]:
    calls = [_call(f"probe7{index}", call_id) for index, call_id in enumerate(call_ids)]
    results = [
        text_message("tool", f"probe8{index}") | {"tool_call_id": call_id} for index, call_id in enumerate(call_ids)
    ]
    return [text_message("assistant", "") | {"tool_calls": calls}, *results]


_SYSTEM = text_message("system", "probe1")
_LATER_SYSTEM = text_message("system", "probe2")
_USER = text_message("user", "probe3")
_LATER_USER = text_message("user", "probe4")
_REPLY = text_message("assistant", "probe5")
_DEVELOPER = text_message("developer", "probe2")
_ID, _OTHER_ID = "abcdefghi", "jklmnopqr"
_CALL = text_message("assistant", "") | {"tool_calls": [_call("f", _ID)]}
_REASONED = [part("probe9", "thinking"), part("probe5")]
_RESULT = text_message("tool", "probe8") | {"tool_call_id": _ID, "name": "f"}
# Workarounds are applied in this order. For requests with tools, a sample that has no tools is given one.
_WORKAROUNDS: list[tuple[Workaround, Conversation]] = [
    (_with_a_list_of_tools, Conversation([_USER])),
    (_with_whole_definitions, Conversation([_USER], [{"type": "function", "function": {"name": "probe6"}}])),
    (_with_no_list_of_types, Conversation([_USER], _tools({"key": {"type": ["string", "null"], "description": ""}}))),
    (_with_defaults_as_text, Conversation([_USER], _tools({"key": {"type": "integer", "enum": [1], "default": 1}}))),
    (_with_tools_in_the_system_message, Conversation([_USER], _tools({}))),
    (_with_no_developer, Conversation([_SYSTEM, _DEVELOPER, _USER])),
    (_with_no_system_message, Conversation([_SYSTEM, _USER])),
    (_with_leading_systems_merged, Conversation([_SYSTEM, _LATER_SYSTEM, _USER])),
    (_with_one_system_message, Conversation([_SYSTEM, _USER, _REPLY, _LATER_SYSTEM, _LATER_USER])),
    (_with_no_system_message_unless_a_user_is_last, Conversation([_SYSTEM, _USER, _REPLY])),
    (_with_results_as_text, Conversation([_USER, _CALL, _RESULT])),
    (_with_stray_results_as_text, Conversation([_USER, _REPLY, _RESULT])),
    (_with_text_beside_calls_as_reasoning, Conversation([_USER, _CALL | {"content": _REASONED}, _RESULT])),
    (_with_numbered_ids_unless_all_fit, Conversation([_USER, *_calls_and_results("call_0")])),
    (_with_numbered_ids, Conversation([_USER, *_calls_and_results(None)])),
    (_with_one_call_a_turn, Conversation([_USER, *_calls_and_results(_ID, _OTHER_ID)])),
    (_with_a_user_first, Conversation([*_calls_and_results(_ID), _REPLY, _USER])),
    (_with_a_user, Conversation([_SYSTEM])),
    (_with_no_empty_reply, Conversation([_USER, text_message("assistant", ""), _LATER_USER])),
    (_with_alternating_turns, Conversation([_USER, _LATER_USER])),
]


class TemplateWorkarounds:
    """Finds the workarounds that one template needs, for requests with tools or for requests without."""

    def __init__(self, render: Render, has_tools: bool) -> None:
        self._render = render
        self._tools = _tools({}) if has_tools else None
        self._needed: list[Workaround] = []
        self._takes_parts = False  # Whether reasoning must be given as a content part, and not as a field.
        for workaround, sample in _WORKAROUNDS:
            if (has_tools or not sample.tools) and not self._shows(sample) and self._shows(sample, workaround):
                self._needed.append(workaround)
        self.shows_tools = has_tools and self._shows(Conversation([_USER]))
        self.shows_calls = self._shows(Conversation([_USER, _calls_and_results(_ID)[0]]))
        reasoned = Conversation([_USER, {"role": "assistant", "content": _REASONED}])
        if not self._shows(reasoned):
            self._takes_parts = True  # The next line tries the sample again, now with parts.
            self._takes_parts = self._shows(reasoned) and not _PRINTED_PART.search(self._rendered(reasoned))

    def apply(self, chat: Conversation, *more: Workaround) -> Conversation:
        """The conversation as the template takes it. Each content is a string, unless reasoning must be a part."""
        for workaround in (*self._needed, *more):
            chat = workaround(chat)
        return chat._replace(messages=list(map(self._for_the_template, chat.messages)))

    def _rendered(self, sample: Conversation, *more: Workaround) -> str:
        """The sample's prompt, with the workarounds `more` applied too, or nothing if the template refuses it."""
        try:
            return self._render(self.apply(sample._replace(tools=sample.tools or self._tools), *more))
        except ValueError:
            return ""

    def _shows(self, sample: Conversation, *more: Workaround) -> bool:
        """Whether the sample's prompt has every probe word, with those of the turns in their order."""
        wanted = _PROBE.findall(str([sample, self._tools]))
        shown = _PROBE.findall(self._rendered(sample, *more))
        turns = (message for message in sample.messages if message["role"] in ("user", "assistant", "tool"))
        words = _PROBE.findall(" ".join(text_of(message["content"]) for message in turns))
        return set(shown).issuperset(wanted) and words == sorted(words, key=shown.index)

    def _for_the_template(self, message: Message) -> Message:
        content = message["content"]
        if not (reasoning := text_of(content, "thinking")):
            return message | {"content": text_of(content)}
        if self._takes_parts and message["role"] in ("system", "assistant"):
            runs = itertools.groupby([*content, part("")], key=lambda each: each["type"])
            return message | {"content": [part(text_of(list(run), kind), kind) for kind, run in runs]}
        if message["role"] != "assistant":
            return message | {"content": "".join(each[each["type"]] for each in content)}
        return message | dict.fromkeys(REASONING_FIELDS, reasoning) | {"content": text_of(content)}
