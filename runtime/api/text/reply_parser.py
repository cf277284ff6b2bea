"""Divides a reply into reasoning, text and tool calls as it arrives. Where the text was cut does not matter."""

import re
from collections.abc import Callable, Collection
from typing import NamedTuple

import regex

from runtime.api.text.cursor import SPACE, Cursor, Parsing
from runtime.api.text.json_values import Json
from runtime.api.text.reply_form import Channels, Markers, Reasoning, ReplyForm
from runtime.api.text.stops import StopFilter
from runtime.api.text.tools.parser import ToolCallParser

_NOTHING = regex.compile("(?!)")
_LINE_BREAKS = regex.compile(r"\n*")


def _exactly(text: str) -> regex.Pattern:
    return regex.compile(re.escape(text))


class Parts(NamedTuple):
    text: str
    reasoning: str | None = None
    tool_calls: list[Json] | None = None


class _Prose:
    """Collects text around markers. Line breaks after a marker are dropped, as is white space that no words follow."""

    def __init__(self, stops: StopFilter | None = None) -> None:
        self.pieces: list[str] = []
        self._stops = stops
        self._spaces = ""  # White space is held back until it is known what follows.
        self._after_marker = False  # Whether no words have come since the last marker.
        self._begun = False  # Whether anything but line breaks has come since the last marker.

    def add(self, text: str) -> None:
        text = text.lstrip("\n") if self._after_marker and not self._begun else text
        self._begun |= bool(text)
        self._show(self._stops.add(text) if self._stops else text)

    def _show(self, text: str) -> None:
        if words := text.rstrip():
            self.pieces.append(self._spaces + words)
            self._spaces, self._after_marker = "", False
        self._spaces += text[len(words) :]

    def interrupt(self) -> None:
        """Notes that a marker comes here. No stop string spans it."""
        self._show(self._stops.flush() if self._stops else "")
        self._after_marker, self._begun = True, False
        if not self.pieces:
            self._spaces = ""

    def end_paragraph(self) -> None:
        """Puts a blank line between the words so far and any that follow."""
        self.interrupt()
        self._spaces = "\n\n" if self.pieces else ""

    def finish(self) -> None:
        self._show(self._stops.flush() if self._stops else "")
        if not self._after_marker:
            self.pieces.append(self._spaces)


class ReplyParser:
    def __init__(
        self,
        form: ReplyForm,
        hidden: Collection[str],
        call_id: Callable[[int], str],
        stops: StopFilter | None = None,
        are_calls: Callable[[str], bool] | None = None,
    ) -> None:
        """`hidden` are the special tokens that reach the parser only because they are markers, and are never shown.

        `stops` sees only the answer's text. `are_calls` is from `call_checker`, for an answer that is constrained.
        """
        self._form, self._hidden, self._call_id = form, hidden, call_id
        self.stops, self._are_calls = stops, are_calls
        self._cursor = Cursor()
        self._call_parser = None
        if form.toolset and form.may_call:
            self._call_parser = ToolCallParser(form.syntax, form.toolset.functions, form.constrains_calls, self._cursor)
        self._whole: list[str] = []
        self._text = _Prose(stops)
        self._reasoning = _Prose()
        self._reasoning.interrupt()
        self._calls: list[Json] = []
        self._taken = 0, 0, 0  # How many pieces of text, pieces of reasoning and calls `parts` has returned.
        self._parsing = self._read_reply()

    def read(self, text: str, finish_reason: str | None) -> None:
        if self._cursor.finish_reason:
            return
        self._whole.append(self._shown(text))
        self._cursor.text += text
        self._cursor.finish_reason = finish_reason
        next(self._parsing, None)

    def parts(self, only_new: bool) -> Parts:
        text = self._whole if self._form.whole_text else self._text.pieces
        reasoning, calls = self._reasoning.pieces, self._calls
        first_text, first_reasoning, first_call = self._taken if only_new else (0, 0, 0)
        self._taken = len(text), len(reasoning), len(calls)
        return Parts(
            "".join(text[first_text:]), "".join(reasoning[first_reasoning:]) or None, calls[first_call:] or None
        )

    def _read_reply(self) -> Parsing[None]:
        channels = self._form.channels
        yield from self._read_messages(channels) if channels else self._read_reasoning_and_calls()
        yield from self._read_up_to(_NOTHING, self._text)
        self._text.finish()

    def _read_messages(self, channels: Channels) -> Parsing[None]:
        """Reads each message by its header. What is left at the cursor afterwards is text."""
        cursor, form = self._cursor, self._form
        while True:
            yield from cursor.take(_exactly(channels.start))
            start = cursor.position
            body = yield from cursor.find(_exactly(channels.body))
            if body is None:  # The reply was cut off within a header, or else the model wrote none.
                if cursor.finish_reason != "length":
                    cursor.position = start
                return
            header = cursor.text[start : body.start()].strip()
            precedes_the_last = header in (channels.reasoning, channels.preamble)
            if precedes_the_last or header.startswith(channels.answer):
                cursor.position = body.end()
            else:
                cursor.position = start
                yield from self._read_addressed_message()
            if not precedes_the_last and (form.constrained or form.constrains_calls):
                return  # A grammar allows no further message, so any that seems to follow is within a string.
            prose = self._reasoning if header == channels.reasoning else self._text
            if not (end := (yield from self._read_up_to(_exactly(channels.end), prose))):
                return
            cursor.position = end.end()
            prose.end_paragraph()

    def _read_addressed_message(self) -> Parsing[None]:
        """Moves past a message that calls one of the functions. Any other stays at the cursor."""
        start = self._cursor.position
        if self._call_parser and (functions := (yield from self._call_parser.read())):
            self._add_calls(functions)
        else:
            self._cursor.position = start

    def _read_reasoning_and_calls(self) -> Parsing[None]:
        cursor, form = self._cursor, self._form
        is_reasoning = False
        if form.reasoning and isinstance(form.markers, Markers):
            opening = regex.compile(SPACE + re.escape(form.markers.opening))
            is_reasoning = form.reasoning is Reasoning.UNDER_WAY or bool((yield from cursor.take(opening)))
            if is_reasoning:
                self._text.interrupt()
                yield from self._read_reasoning(form.markers.closing)
        if not (is_reasoning or form.constrained):
            yield from cursor.take(_exactly(form.lead))
        if self._call_parser and self._are_calls:
            yield from self._read_calls_in_place_of_an_answer(self._call_parser, self._are_calls, is_reasoning)
        elif self._call_parser:
            yield from self._read_text_and_calls(self._call_parser)

    def _read_reasoning(self, closing: str) -> Parsing[None]:
        """Reads to the end of the reasoning. Calls within it count only if the model stops after them."""
        cursor = self._cursor
        calls = None if self._form.constrains_calls else self._call_parser  # No grammar covers calls in reasoning.
        watched = regex.compile(re.escape(closing) + (f"|{calls.opening.pattern}" if calls else ""), regex.DOTALL)
        while found := (yield from self._read_up_to(watched, self._reasoning)):
            if calls is None or found[0] == closing:
                cursor.position = found.end()
                return
            if functions := (yield from self._calls_that_end_the_reply(calls, closing)):
                self._add_calls(functions)
                return
            self._reasoning.add(self._shown(cursor.text[found.start() : cursor.position]))

    def _calls_that_end_the_reply(self, calls: ToolCallParser, closing: str) -> Parsing[list[Json]]:
        """The calls here, if the reply ends with them. Otherwise moves at least a character, and not past `closing`."""
        cursor, functions = self._cursor, []
        start = cursor.position
        passed = cursor.position + 1
        while (more := (yield from calls.read())) and closing not in cursor.text[start : cursor.position]:
            functions += more
            yield from calls.skip_separator()
            if (yield from cursor.has_stopped()):
                return functions
            yield from cursor.skip()
            start = passed = cursor.position
        cursor.position = passed
        return []

    def _read_text_and_calls(self, calls: ToolCallParser) -> Parsing[None]:
        cursor = self._cursor
        while opening := (yield from self._read_up_to(calls.opening, self._text)):
            if not calls.opens_a_call(opening):
                cursor.position += 1
                self._text.add(opening[0][0])
            elif functions := (yield from calls.read()):
                self._add_calls(functions)
                yield from calls.skip_separator()
            else:
                self._text.add(self._shown(cursor.text[opening.start() : cursor.position]))
                if self._form.constrains_calls:  # What follows may be the inside of a string, which is free text.
                    return

    def _read_calls_in_place_of_an_answer(
        self, calls: ToolCallParser, are_calls: Callable[[str], bool], after_reasoning: bool
    ) -> Parsing[None]:
        cursor = self._cursor
        if after_reasoning:
            yield from cursor.skip(_LINE_BREAKS)
        while True:
            start = cursor.position
            opening = yield from cursor.peek(calls.opening)
            functions = (yield from calls.read()) if opening and calls.opens_a_call(opening) else []
            if not (functions and are_calls(cursor.text[start : cursor.position])):
                cursor.position = start
                return
            self._add_calls(functions)
            yield from calls.skip_separator()
            yield from cursor.skip(_LINE_BREAKS)

    def _read_up_to(self, pattern: regex.Pattern, prose: _Prose) -> Parsing[regex.Match | None]:
        return self._cursor.find(pattern, lambda text: prose.add(self._shown(text)))

    def _shown(self, text: str) -> str:
        for token in self._hidden:
            text = text.replace(token, "")
        return text

    def _add_calls(self, functions: list[Json]) -> None:
        assert self._form.toolset is not None
        if self.stops and self.stops.found:
            return
        self._text.interrupt()
        for function in functions:
            if self._form.toolset.parallel or not self._calls:
                self._calls.append({"id": self._call_id(len(self._calls)), "type": "function", "function": function})
