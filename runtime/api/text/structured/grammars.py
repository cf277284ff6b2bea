"""The grammar of a whole reply: any reasoning, then an answer or tool calls. It is Lark, as llguidance reads it."""

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

from runtime.api.text.cursor import SPACE
from runtime.api.text.reply_form import Channels, Reasoning, ReplyForm
from runtime.api.text.structured.calls import CallGrammar, fixed_text, text_without_calls
from runtime.api.text.structured.depth import check_parts, on_a_deep_stack, parts_in
from runtime.api.text.structured.gbnf.parser import is_gbnf, parse_gbnf
from runtime.api.text.structured.gbnf.writer import lark_of
from runtime.api.text.structured.lark import adapted_lark
from runtime.api.text.structured.schemas import enforced
from runtime.api.text.structured.writer import ANY_TEXT, GrammarWriter, pattern, quoted
from runtime.model.sampling.params import SamplingParams, StructuredOutputsParams, wanted_structure
from runtime.sequences.constraints import short_error


@lru_cache(maxsize=64)  # A large GBNF grammar takes a second, and a job gives it with every row.
def _lark(grammar: str) -> str:
    """A GBNF or Lark grammar, as Lark that llguidance reads with the same meaning."""
    check_parts(parts_in(grammar))
    grammar = grammar.removeprefix("\ufeff")  # Some editors save a file with a BOM.
    return lark_of(parse_gbnf(grammar)) if is_gbnf(grammar) else adapted_lark(grammar)


def answer_grammar(wanted: StructuredOutputsParams) -> dict[str, Any]:
    """The constraint as one of llguidance's grammars: `{"lark_grammar": ...}` or `{"json_schema": ...}`."""
    if wanted.choice:  # The choices are one terminal, since the parser limits how many can come next.
        return {"lark_grammar": "start: CHOICE\nCHOICE: " + " | ".join(map(quoted, wanted.choice))}
    if wanted.regex is not None:
        check_parts(parts_in(wanted.regex))
        return {"lark_grammar": f"start: {pattern(wanted.regex)}" if wanted.regex else 'start: ""'}
    if wanted.grammar is not None:
        return {"lark_grammar": _lark(wanted.grammar)}
    return {"json_schema": enforced(str(wanted.json or '{"type": "object"}'))}


def _after_any_reasoning(writer: GrammarWriter, form: ReplyForm, reply: str, is_free_text: bool) -> str:
    """Lark for any reasoning and then `reply`. Before free text, white space may precede the opening marker."""
    if form.reasoning is None or isinstance(form.markers, Channels):
        return reply
    opening, closing = form.markers
    rest = writer.up_to(closing) + ("" if is_free_text else r" /\n{1,2}/?") + f" {reply}"
    if is_free_text and not form.may_call:  # No answer is required, so the model may stop within its reasoning.
        rest = f"({rest} | {ANY_TEXT})"
    if form.reasoning is Reasoning.UNDER_WAY:
        return rest
    if is_free_text:
        return f"{writer.up_to(opening, pattern(SPACE))} {rest} | {reply}"
    lead = f"{quoted(form.lead)}?" if form.lead else ""
    return f"{lead} {writer.literal(opening)} {rest} | {reply}"


def _messages(writer: GrammarWriter, form: ReplyForm, channels: Channels, answer: str | None) -> str:
    """Lark for a reply in channels: any reasoning, any preamble, and then an answer or one call."""

    def header(channel: str) -> str:
        return f"{fixed_text(writer, channel)} {writer.literal(channels.body)}"

    def optional_message(channel: str) -> str:
        return f"({header(channel)} {writer.up_to(channels.end)} {writer.literal(channels.start)})?"

    reasoning = optional_message(channels.reasoning)
    final = f"{header(channels.answer)} {answer or ANY_TEXT}"
    if not (form.toolset and form.may_call):
        return f"{reasoning} {final}"
    call = CallGrammar(writer, form.syntax, form.toolset._replace(parallel=False)).calls()
    if form.toolset.required:
        return f"{reasoning} {call}"
    preamble = "" if answer else optional_message(channels.preamble)
    return f"{reasoning} {preamble} ({call} | {final})"


def grammar_for(
    wanted: StructuredOutputsParams | None, form: ReplyForm, special_tokens: Mapping[int, str]
) -> str | None:
    """The grammar of a reply, or None if nothing constrains it."""
    writer = GrammarWriter(special_tokens)
    toolset = form.toolset
    answer = writer.inner(answer_grammar(wanted)) if wanted else None
    bans_calls = bool(toolset and not form.may_call and form.syntax.formats)
    if not (answer or form.constrains_calls or bans_calls):
        return None
    if form.channels:
        return writer.whole(_messages(writer, form, form.channels, answer))
    if toolset and form.constrains_calls:
        calls = CallGrammar(writer, form.syntax, toolset)
        if toolset.required:
            reply = calls.calls()
        elif answer:
            reply = f"{calls.calls()} | {answer}"
        else:
            reply = calls.text_and_any_calls()
    else:
        reply = answer or text_without_calls(writer, form.syntax, form.added_tokens)
    is_free_text = not (answer or (toolset and toolset.required))
    return writer.whole(_after_any_reasoning(writer, form, writer.rule(reply), is_free_text))


def call_checker(form: ReplyForm) -> Callable[[str], bool]:
    """Makes a function that tells whether a text is calls that follow their schemas.

    A constrained answer can look like a call, as any JSON object can be one of Llama's. The grammar allows both, so
    the parser must ask which it was.
    """
    from llguidance import LLMatcher, LLTokenizer

    assert form.toolset is not None
    writer = GrammarWriter({})
    grammar = writer.whole(CallGrammar(writer, form.syntax, form.toolset).calls())
    compiled = on_a_deep_stack(lambda: LLMatcher(LLTokenizer("byte"), grammar, log_level=0))

    def are_calls(text: str) -> bool:
        matcher = compiled.deep_copy()
        spelled = list(text.encode())
        return matcher.try_consume_tokens(spelled) == len(spelled) and matcher.is_accepting()

    return are_calls


def check_structure(params: SamplingParams) -> None:
    """Refuses structured outputs that cannot be enforced, as far as that shows before a tokenizer has loaded."""
    if grammar := grammar_for(wanted_structure(params), ReplyForm(), {}):
        from llguidance import LLMatcher

        if error := on_a_deep_stack(lambda: LLMatcher.validate_grammar(grammar)):
            raise ValueError(f"the constraint cannot be enforced: {short_error(error)}")
