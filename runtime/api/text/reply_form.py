"""How a model marks its reasoning and its tool calls, and so what form a reply to one conversation has."""

import json
import re
from enum import Enum, auto
from typing import Any, NamedTuple

from runtime.api.text.json_values import Json
from runtime.api.text.messages import REASONING_FIELDS
from runtime.api.text.tokenizer import Tokenizer
from runtime.api.text.tools.parser import syntax_of_field
from runtime.api.text.tools.syntaxes import HERMES, Syntax, syntax_in
from runtime.api.text.tools.toolset import Toolset
from runtime.errors import first_line


class Markers(NamedTuple):
    opening: str
    closing: str


class Channels(NamedTuple):
    """The markers of a reply that is a series of messages. Each has a header, which names its channel or a function."""

    reasoning: str
    preamble: str  # This channel has what the model tells the user before a call.
    answer: str
    body: str  # This ends a header.
    end: str
    start: str  # This begins each message but the first, which the prompt has begun.


_HARMONY = Channels(
    "<|channel|>analysis", "<|channel|>commentary", "<|channel|>final", "<|message|>", "<|end|>", "<|start|>assistant"
)
_GEMMA = Markers("<|channel>thought", "<channel|>")
_THINK = Markers("<think>", "</think>")
_USUAL_MARKERS = _GEMMA, _THINK, Markers("[THINK]", "[/THINK]")


class Reasoning(Enum):
    """The state of reasoning at the end of the prompt. None in its place means that the reply has no reasoning."""

    MAY_BEGIN = auto()
    UNDER_WAY = auto()


class ReplyForm(NamedTuple):
    """What one reply may hold. Any reasoning comes first, and then come text and tool calls."""

    reasoning: Reasoning | None = None
    markers: Markers | Channels = _THINK
    toolset: Toolset | None = None
    syntax: Syntax = HERMES
    whole_text: bool = True  # Whether the returned text keeps the reasoning.
    constrained: bool = False  # Whether the request has structured outputs.
    added_tokens: frozenset[str] = frozenset()  # The tokenizer's added tokens, each written in one step.
    lead: str = ""  # The white space with which the model begins its reply. It is no part of the answer.

    @property
    def channels(self) -> Channels | None:
        """The reply's channels, unless it has none or only continues the answer."""
        return self.markers if self.reasoning and isinstance(self.markers, Channels) else None

    @property
    def may_call(self) -> bool:
        return bool(self.toolset and self.toolset.functions)

    @property
    def constrains_calls(self) -> bool:
        """Whether the reply may have calls, and a grammar makes them follow their schemas."""
        return bool(self.toolset and self.may_call and (self.constrained or self.toolset.constrains_calls))

    @property
    def answers_or_calls(self) -> bool:
        """Whether the model chooses between calls and a constrained answer."""
        return bool(self.toolset and self.may_call and self.constrained and not self.toolset.required)

    def spelled_markers(self) -> str:
        """A text that holds every marker that is to be looked for."""
        of_calls = self.syntax.spelled() if self.may_call else ""
        of_reasoning = self.markers if self.reasoning else ()
        return " ".join([of_calls, *of_reasoning]).strip()


def _shipped_fields(tokenizer: Tokenizer) -> dict[str, Json]:
    """The fields of the checkpoint's own response template. Raises ValueError or TypeError if that is malformed."""
    if not (template := getattr(tokenizer.hf, "response_template", None)):
        return {}
    from transformers.utils.chat_parsing import ResponseParser

    ResponseParser(template, prefix="")  # The parser is made only so that it checks the template.
    return template["fields"]


def _marker_of(anchor: Any) -> str:
    """The text of a response field's `open` or `close`, or the first if it lists several."""
    return (anchor[0] if isinstance(anchor, list) else anchor or "").strip()


class ReplyConventions:
    """A model's reasoning markers and tool call syntax, from its response template or else from its chat template."""

    def __init__(self, tokenizer: Tokenizer, chat_template: str) -> None:
        self.error: str | None = None  # Why a reply cannot be divided into reasoning, text and calls.
        has_channels = _HARMONY.answer + _HARMONY.body in chat_template
        try:
            # No grammar could follow a response template's fields through channels, so they are not used there.
            fields = {} if has_channels else _shipped_fields(tokenizer)
        except (ValueError, TypeError) as error:
            fields = {}
            self.error = f"mend or remove the response_template in tokenizer_config.json: {first_line(error)}"
        calls = fields.get("tool_calls", {})
        self.syntax = syntax_in(chat_template)
        if calls.keys() & {"open", "open_pattern"}:
            self.syntax = syntax_of_field(calls, self.syntax)
        reasoning = next((fields[name] for name in REASONING_FIELDS if name in fields), {})
        shipped = Markers(_marker_of(reasoning.get("open")), _marker_of(reasoning.get("close")))
        self.added_tokens = frozenset(tokenizer.hf.get_added_vocab())
        known = " ".join([chat_template, json.dumps(reasoning), *self.added_tokens])
        usual = (markers for markers in _USUAL_MARKERS if any(marker in known for marker in markers))
        markers = shipped if all(shipped) else next(usual, None)
        self.markers: Markers | Channels | None = _HARMONY if has_channels else markers
        # Harmony's and Gemma's markers have words between their special tokens, which would run into an undivided text.
        self.divides_by_default = self.markers in (_HARMONY, _GEMMA)

    def reasoning_after(self, prompt: str, begun_reply: str | None) -> Reasoning | None:
        """The state of reasoning after a rendered prompt. `begun_reply` is any message that the model continues."""
        if self.markers is None:
            return None
        if isinstance(self.markers, Channels):
            return Reasoning.MAY_BEGIN if begun_reply is None else None
        opening, closing = self.markers
        if prompt.rstrip().endswith(closing):
            return None
        if prompt.rstrip().endswith(opening):
            return Reasoning.UNDER_WAY
        if not begun_reply:
            return Reasoning.MAY_BEGIN
        is_open = re.match(r"\s*" + re.escape(opening), begun_reply) and closing not in begun_reply
        return Reasoning.UNDER_WAY if is_open else None
