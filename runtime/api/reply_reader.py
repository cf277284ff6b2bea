"""Divides a reply into reasoning, text and tool calls as it arrives. The result does not depend on how it was cut.

transformers' parser finds the regions. Each call's region is then parsed by itself, so a bad one spoils no other.
"""

import json
import re
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from runtime.api.dialect import Reasoning, ReplyForm
from runtime.api.tools.toolbox import Json


class Parts(NamedTuple):
    text: str
    reasoning: str | None = None
    tool_calls: list[Json] | None = None


class _Prose:
    """Text that markers interrupt. It loses the line breaks after one, and any white space that no words follow."""

    def __init__(self) -> None:
        self.pieces: list[str] = []
        self._spaces = ""  # held until it is known what follows
        self._after_marker = False  # and no words since
        self._begun = False  # anything but line breaks since the marker

    def add(self, text: str) -> None:
        text = text.lstrip("\n") if self._after_marker and not self._begun else text
        self._begun |= bool(text)
        if words := text.rstrip():
            self.pieces.append(self._spaces + words)
            self._spaces, self._after_marker = "", False
        self._spaces += text[len(words) :]

    def interrupt(self) -> None:
        self._after_marker, self._begun = True, False
        if not self.pieces:
            self._spaces = ""

    def finish(self) -> None:
        if not self._after_marker:
            self.pieces.append(self._spaces)


def _regions(form: ReplyForm) -> Json:
    """A response template that gives each call's region as it was written."""
    fields: dict[str, Json] = {"text": {}}
    if form.reasoning:
        fields["reasoning"] = {
            "open_pattern": r"\A\s*" + re.escape(form.markers.opening),
            "close": form.markers.closing,
        }
    if form.toolbox:
        opening, closing = form.syntax.markers
        fields["call"] = {
            "open_pattern": f"(?P<opening>{opening})(?P<closing>)",  # the second is for a call that is never closed
            "content_args": {"strip": False},
            "transform": ["{opening}", "{content}", "{closing}"],
        } | ({"close_pattern": f"(?P<closing>{closing})"} if closing else {})
    return {"start_anchor_pattern": r"\A", "fields": fields}


class ReplyReader:
    def __init__(self, form: ReplyForm, hidden: Collection[str], call_id: Callable[[int], str]) -> None:
        """`hidden` are the special tokens that it is given only because they are markers."""
        self._form, self._hidden, self._call_id = form, hidden, call_id
        self._parser: Any = None
        self._whole: list[str] = []
        self._prose = {"text": _Prose(), "reasoning": _Prose()}
        self._prose["reasoning"].interrupt()
        self._calls: list[Json] = []
        self._taken = 0, 0, 0  # of the text's pieces, the reasoning's, and the calls
        self._finished = False

    def read(self, text: str, finish_reason: str | None) -> None:
        if self._finished:
            return
        if self._parser is None:
            from transformers.utils.chat_parsing import ResponseParser

            opened = self._form.markers.opening if self._form.reasoning is Reasoning.UNDER_WAY else ""
            self._parser = ResponseParser(_regions(self._form), prefix=opened)
        self._whole.append(self._shown(text))
        for event in self._parser.feed(text):
            self._follow(event, cut_off=False)
        if finish_reason:
            for event in self._parser.finalize()[1]:
                self._follow(event, cut_off=finish_reason != "stop")
            self._prose["text"].finish()
            self._finished = True

    def _shown(self, text: str) -> str:
        for token in self._hidden:
            text = text.replace(token, "")
        return text

    def _follow(self, event: Json, cut_off: bool) -> None:
        match event["field"], event["type"]:
            case ("text" | "reasoning") as field, "region_chunk":
                self._prose[field].add(self._shown(event["text"]))
            case "reasoning", "region_open":
                self._prose["text"].interrupt()
            case "call", "region_close":
                *_, closing = region = event["value"]
                if (closing or not cut_off) and self._take_calls("".join(region)):
                    self._prose["text"].interrupt()
                else:
                    self._prose["text"].add(self._shown("".join(region)))

    def _take_calls(self, region: str) -> bool:
        """False unless it holds only calls of tools that may be called."""
        toolbox = self._form.toolbox
        assert toolbox is not None
        try:
            calls = self._form.syntax.read(region, toolbox.definitions)
            functions = [{"name": name, "arguments": _strict_json(arguments)} for name, arguments in calls]
        except ValueError:
            return False
        if not all(name in toolbox.functions for name, _ in calls):
            return False
        for function in functions:
            if toolbox.parallel or not self._calls:
                self._calls.append({"id": self._call_id(len(self._calls)), "type": "function", "function": function})
        return True

    def parts(self, only_new: bool) -> Parts:
        text = self._whole if self._form.whole_text else self._prose["text"].pieces
        reasoning, calls = self._prose["reasoning"].pieces, self._calls
        first_text, first_reasoning, first_call = self._taken if only_new else (0, 0, 0)
        self._taken = len(text), len(reasoning), len(calls)
        return Parts(
            "".join(text[first_text:]), "".join(reasoning[first_reasoning:]) or None, calls[first_call:] or None
        )


def _strict_json(value: Json) -> str:
    """Raises ValueError for what Python reads but others cannot: NaN, and half a surrogate pair."""
    return json.dumps(value, ensure_ascii=False, allow_nan=False).encode().decode()
