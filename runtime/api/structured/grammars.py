"""The grammar of a whole reply: any reasoning, then an answer or tool calls. It is Lark, as llguidance reads it."""

import json
import re
from collections.abc import Mapping

from runtime.api.dialect import Reasoning, ReplyForm
from runtime.api.structured.answers import answer_grammar, quoted
from runtime.api.structured.depth import on_a_deep_stack
from runtime.api.structured.schemas import enforced
from runtime.api.tools.toolbox import Json, Toolbox
from runtime.engine.constraints import briefly
from runtime.engine.params import (
    SamplingParams,
    StructuredOutputsParams,
    check_constraint_text,
    check_schema,
    wanted_structure,
)

_ANY_TEXT = "/(?s:.*)/"  # of ordinary tokens: never a special one


def _arguments(function: Json) -> Json:
    given = json.loads(check_schema("parameters", function.get("parameters") or {"properties": {}}))
    return {"json_schema": enforced(json.dumps({"type": "object"} | given))}


class _Writer:
    def __init__(self, special_tokens: Mapping[int, str]) -> None:
        self._special_ids = {text: token for token, text in special_tokens.items()}
        self._rules: list[str] = []
        self._inner: list[Json] = []

    def rule(self, body: str, attribute: str = "") -> str:
        name = f"rule_{len(self._rules)}"
        self._rules.append(f"{name}{attribute}: {body}")
        return name

    def inner(self, grammar: Json) -> str:
        name = f"inner_{len(self._inner)}"
        self._inner.append({"name": name, **grammar})
        return f"@{name}"

    def literal(self, text: str) -> str:
        """A marker that is a special token is named by its id."""
        specials = "|".join(re.escape(special) for special in self._special_ids if special in text)
        pieces = filter(None, re.split(f"({specials})", text) if specials else [text])
        return " ".join(
            f"<[{self._special_ids[each]}]>" if each in self._special_ids else quoted(each) for each in pieces
        )

    def text_up_to(self, marker: str) -> str:
        if marker in self._special_ids:
            return f"{_ANY_TEXT} {self.literal(marker)}"
        return self.rule(f"{_ANY_TEXT} {quoted(marker)}", "[lazy]")

    def whole(self, start: str) -> str:
        outer = {"lark_grammar": "\n".join([f"start: {start}", *self._rules])}
        return json.dumps({"grammars": [outer, *self._inner]}, ensure_ascii=False)


def _reasoning(writer: _Writer, form: ReplyForm) -> str:
    if form.reasoning is None:
        return ""
    rest = writer.text_up_to(form.markers.closing) + r" /\n{1,2}/?"
    return rest if form.reasoning is Reasoning.UNDER_WAY else f"({writer.literal(form.markers.opening)} {rest})?"


def _calls_after_the_marker(writer: _Writer, form: ReplyForm, toolbox: Toolbox) -> str:
    frame, each = form.syntax.frame, []
    assert frame is not None
    check_constraint_text("tools", json.dumps(list(toolbox.functions.values()), ensure_ascii=False))
    for name, function in toolbox.functions.items():
        before, after = map(writer.literal, frame.around_arguments(name))
        each.append(f"{before} {writer.inner(_arguments(function))} {after}")
    call = writer.rule(" | ".join(each))
    more = f"({writer.literal(frame.separator)} {call})*" if toolbox.parallel and frame.separator else ""
    return f"{writer.literal(frame.opening)} {call} {more} {writer.literal(frame.closing)}"


def grammar_for(
    wanted: StructuredOutputsParams | None, form: ReplyForm, special_tokens: Mapping[int, str]
) -> str | None:
    """None if the reply is free."""
    writer = _Writer(special_tokens)
    toolbox = form.toolbox
    frame = form.syntax.frame
    if not (toolbox and frame and (wanted or toolbox.holds_calls)):
        return writer.whole(f"{_reasoning(writer, form)} {writer.inner(answer_grammar(wanted))}") if wanted else None
    calls = _calls_after_the_marker(writer, form, toolbox)
    if toolbox.required:
        reply = f"{writer.literal(frame.marker)} {calls}"
    elif wanted:
        reply = f"{writer.literal(frame.marker)} {calls} | {writer.inner(answer_grammar(wanted))}"
    else:
        reply = f"{writer.text_up_to(frame.marker)} {calls} | {_ANY_TEXT}"
    return writer.whole(f"{_reasoning(writer, form)} ({reply})")


def check_structure(params: SamplingParams) -> None:
    """Refuses what can be refused with no tokenizer, and so before a model loads."""
    if grammar := grammar_for(wanted_structure(params), ReplyForm(), {}):
        from llguidance import LLMatcher

        if error := on_a_deep_stack(lambda: LLMatcher.validate_grammar(grammar)):
            raise ValueError(f"the constraint cannot be enforced: {briefly(error)}")
