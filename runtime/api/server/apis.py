"""The APIs that generate. Each parses its own body into the one `Call`, and writes its own form of reply."""

from collections.abc import Callable
from typing import Any, NamedTuple

from runtime.api.server.anthropic.calls import parse_messages
from runtime.api.server.anthropic.replies import MessagesReply
from runtime.api.server.openai.calls import Call, parse_chat, parse_completion
from runtime.api.server.openai.replies import ChoicesReply
from runtime.api.server.reply import Reply
from runtime.api.server.responses.calls import parse_responses
from runtime.api.server.responses.replies import ResponsesReply


class Api(NamedTuple):
    url: str
    parse: Callable[[Any], Call]
    reply: type[Reply]


COMPLETIONS = Api("/v1/completions", parse_completion, ChoicesReply)
CHAT = Api("/v1/chat/completions", parse_chat, ChoicesReply)
RESPONSES = Api("/v1/responses", parse_responses, ResponsesReply)
MESSAGES = Api("/v1/messages", parse_messages, MessagesReply)
OPENAI_APIS = CHAT, COMPLETIONS, RESPONSES
