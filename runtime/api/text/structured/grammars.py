"""The grammar of a whole reply: any reasoning, then an answer or tool calls. It is Lark, as llguidance reads it."""

from collections.abc import Callable, Mapping

from runtime.api.text.cursor import SPACE
from runtime.api.text.dialect import Reasoning, ReplyForm
from runtime.api.text.structured.answers import answer_grammar
from runtime.api.text.structured.calls import CallGrammar, text_without_calls
from runtime.api.text.structured.depth import on_a_deep_stack
from runtime.api.text.structured.writer import ANY_TEXT, GrammarWriter, pattern
from runtime.model.sampling.params import SamplingParams, StructuredOutputsParams, wanted_structure
from runtime.sequences.constraints import briefly


def _after_any_reasoning(writer: GrammarWriter, form: ReplyForm, reply: str, is_free_text: bool) -> str:
    """Free text may begin with white space, after which the reader still sees reasoning open."""
    if form.reasoning is None:
        return reply
    opening, closing = form.markers
    rest = writer.up_to(closing) + ("" if is_free_text else r" /\n{1,2}/?") + f" {reply}"
    if is_free_text and not form.may_call:  # Nothing is owed after the reasoning, so the model may stop within it.
        rest = f"({rest} | {ANY_TEXT})"
    if form.reasoning is Reasoning.UNDER_WAY:
        return rest
    return f"{writer.up_to(opening, pattern(SPACE)) if is_free_text else writer.literal(opening)} {rest} | {reply}"


def grammar_for(
    wanted: StructuredOutputsParams | None, form: ReplyForm, special_tokens: Mapping[int, str]
) -> str | None:
    """None if the reply is free."""
    writer, toolbox = GrammarWriter(special_tokens), form.toolbox
    answer = writer.inner(answer_grammar(wanted)) if wanted else None
    if toolbox and form.holds_calls:
        calls = CallGrammar(writer, form.syntax, toolbox)
        if toolbox.required:
            reply = calls.calls()
        elif answer:
            reply = f"{calls.calls()} | {answer}"
        else:
            reply = calls.text_and_any_calls()
    elif answer:
        reply = answer
    elif toolbox and not form.may_call and form.syntax.formats:
        reply = text_without_calls(writer, form.syntax, form.added_tokens)
    else:
        return None
    is_free_text = not (answer or (toolbox and toolbox.required))
    return writer.whole(_after_any_reasoning(writer, form, writer.rule(reply), is_free_text))


def call_checker(form: ReplyForm) -> Callable[[str], bool]:
    """Tells whether a text is calls that follow their schemas.

    A constrained answer can look like a call, as any JSON object can be one of Llama's. The grammar allows both, so
    the reader must ask which it was.
    """
    from llguidance import LLMatcher, LLTokenizer

    assert form.toolbox is not None
    writer = GrammarWriter({})
    grammar = writer.whole(CallGrammar(writer, form.syntax, form.toolbox).calls())
    compiled = on_a_deep_stack(lambda: LLMatcher(LLTokenizer("byte"), grammar, log_level=0))

    def are_calls(text: str) -> bool:
        matcher, spelled = compiled.deep_copy(), list(text.encode())
        return matcher.try_consume_tokens(spelled) == len(spelled) and matcher.is_accepting()

    return are_calls


def check_structure(params: SamplingParams) -> None:
    """Refuses what can be refused with no tokenizer, and so before a model loads."""
    if grammar := grammar_for(wanted_structure(params), ReplyForm(), {}):
        from llguidance import LLMatcher

        if error := on_a_deep_stack(lambda: LLMatcher.validate_grammar(grammar)):
            raise ValueError(f"the constraint cannot be enforced: {briefly(error)}")
