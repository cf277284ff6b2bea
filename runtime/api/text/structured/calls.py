"""The grammar of tool calls, from the table in `tools/syntaxes.py`."""

import json
import re
from collections.abc import Collection
from functools import cache, partial

from runtime.api.text.cursor import SPACE
from runtime.api.text.structured.arguments import KeyedGrammar
from runtime.api.text.structured.writer import ANY_TEXT, GrammarWriter, pattern, quoted
from runtime.api.text.tools import syntaxes
from runtime.api.text.tools.parameters import listed_parameters, schema_of
from runtime.api.text.tools.syntaxes import NAME, CallFormat, KeyedArguments, Syntax, any_spacing, pieces_of
from runtime.api.text.tools.toolset import Toolset
from runtime.model.sampling.params import check_constraint_text

_CALL_ID = "/[A-Za-z0-9]{9}/"


def fixed_text(writer: GrammarWriter, text: str) -> str:
    """Lark for a text of the table, with a lexeme for each piece, so that texts and JSON can share a beginning."""
    return " ".join(_CALL_ID if piece == syntaxes.CALL_ID else writer.literal(piece) for piece in pieces_of(text))


def text_without_calls(writer: GrammarWriter, syntax: Syntax, added_tokens: Collection[str]) -> str:
    """Lark for any text with no marker of a call, and no JSON object that begins as a call does.

    The functions' names are left out, since llguidance runs out of fuel on the complement of a large regex.
    """
    beginnings = [re.escape(each.marker) for each in syntax.formats if each.marker]
    for format in (each for each in syntax.formats if each.is_object and not each.marker):
        beginnings.append(format.opening('[^"]*') + SPACE + any_spacing(format.parts().middle))
    text = f"{ANY_TEXT} & ~({ANY_TEXT} {pattern('|'.join(dict.fromkeys(beginnings)))} {ANY_TEXT})"
    # A model that is stopped within an opening misspells it and goes on. One that cannot begin it answers in words.
    spelled_out = (each for each in syntax.formats if each.marker not in added_tokens)
    brackets = {(each.marker + each.before + each.call)[0] for each in spelled_out} & set("<[{")
    for bracket in sorted(brackets):
        text += f" & ~({pattern(SPACE)} {quoted(bracket)} {ANY_TEXT})"
    text = writer.lexeme(text)
    special = writer.any_special_token(but_those_in=syntax.spelled())
    return f"{text} ({special} {text})*" if special else text  # A special token may be one of the request's stops.


class CallGrammar:
    """Writes the rules for calls of a request's functions. Each method returns Lark."""

    def __init__(self, writer: GrammarWriter, syntax: Syntax, toolset: Toolset) -> None:
        check_constraint_text("tools", json.dumps(list(toolset.functions.values()), ensure_ascii=False))
        self._writer, self._syntax, self._toolset = writer, syntax, toolset
        self._formats = [each for each in syntax.formats if not each.parse_only]
        self._text = partial(fixed_text, writer)
        self._arguments = cache(self._arguments_of)

    def calls(self) -> str:
        """One or more calls, and nothing else."""
        return f"{self._group()} {self._further_groups()}"

    def text_and_any_calls(self) -> str:
        """Any text, and from the first opening on, calls.

        An opening with no marker is two lazy lexemes: up to the name, and the name. If another text follows the first,
        it was prose. So the lexer looks for the functions' names only where one may stand.
        """
        writer = self._writer
        choices, false_starts = [], []
        for format in self._formats:
            if format.marker:
                choices.append(f"{writer.up_to(format.marker)} {self._after_marker(format)}")
                continue
            before_name, _, after_name = format.opening(NAME).partition(NAME)
            space = SPACE if before_name.endswith(SPACE) else ""  # A lazy lexeme would end before the space.
            start = writer.lazy(f"{ANY_TEXT} {pattern(before_name)}")
            by_name = (
                f"{writer.lazy(pattern(space + re.escape(name) + after_name))} {self._after_name(format, name)}"
                for name in self._toolset.functions
            )
            choices.append(f"{start} {writer.rule(' | '.join(by_name))} {self._after_first_call(format)}")
            false_starts.append(start)
        prose = f"({' | '.join(false_starts)})*" if false_starts else ""
        return f"{prose} ({writer.rule(' | '.join(choices))} {self._further_groups()} | {ANY_TEXT})"

    def _group(self) -> str:
        """The calls that share a marker."""
        return self._writer.rule(
            " | ".join(f"{self._text(each.marker)} {self._after_marker(each)}" for each in self._formats)
        )

    def _further_groups(self) -> str:
        """Any calls after the first group. The reply may end after a separator, or a line break would force a call."""
        if not self._toolset.parallel:
            return ""
        between = self._text(self._syntax.between)
        return f"({between} {self._group()})*" + (f" ({between})?" if between else "")

    def _after_marker(self, format: CallFormat) -> str:
        return f"{self._text(format.before)} {self._call(format)} {self._after_first_call(format)}"

    def _after_first_call(self, format: CallFormat) -> str:
        if not (self._toolset.parallel and format.separator):
            return self._text(format.after)
        more = self._writer.rule(f"({self._text(format.separator)} {self._call(format)})*")
        return f"{more} {self._text(format.after)}"

    def _call(self, format: CallFormat) -> str:
        head, named, _ = format.parts()
        by_name = (
            f"{quoted(named.replace(NAME, name))} {self._after_name(format, name)}" for name in self._toolset.functions
        )
        return f"{self._text(head)} {self._writer.rule(' | '.join(by_name))}"

    def _after_name(self, format: CallFormat, name: str) -> str:
        return f"{self._text(format.parts().middle)} {self._arguments(name, format.keyed)} {self._text(format.end)}"

    def _arguments_of(self, name: str, keyed: KeyedArguments | None) -> str:
        writer, function = self._writer, self._toolset.functions[name]
        if keyed is None:
            return writer.inner({"json_schema": schema_of(function)})
        listed = listed_parameters(function)
        assert listed is not None  # Otherwise `Syntax.constrainable` would have left out the format.
        return KeyedGrammar(writer, keyed, function).members(listed)
