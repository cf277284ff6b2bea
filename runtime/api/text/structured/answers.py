"""The grammar of an answer, from the schema, regex, choice or grammar that a request gives."""

import json
from functools import lru_cache
from typing import Any

from runtime.api.text.structured.depth import check_parts, parts_in
from runtime.api.text.structured.gbnf.parser import is_gbnf, parse_gbnf
from runtime.api.text.structured.gbnf.writer import lark_of
from runtime.api.text.structured.lark import fitted_lark
from runtime.api.text.structured.schemas import enforced
from runtime.model.sampling.params import StructuredOutputsParams


def quoted(text: str) -> str:
    """The text as a string literal of Lark."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")  # JSON leaves that control as it is


@lru_cache(maxsize=64)  # a large GBNF grammar takes a second, and a job gives it with every row
def _lark(grammar: str) -> str:
    """A grammar in either dialect, as Lark that llguidance reads with the same meaning."""
    check_parts(parts_in(grammar))
    grammar = grammar.removeprefix("\ufeff")  # as some editors save a file
    return lark_of(parse_gbnf(grammar)) if is_gbnf(grammar) else fitted_lark(grammar)


def answer_grammar(wanted: StructuredOutputsParams) -> dict[str, Any]:
    """The constraint as one of llguidance's grammars: `{"lark_grammar": ...}` or `{"json_schema": ...}`."""
    from llguidance import regex_to_lark

    if wanted.choice:  # as one terminal, since the parser limits how many terminals can come next
        return {"lark_grammar": "start: CHOICE\nCHOICE: " + " | ".join(map(quoted, wanted.choice))}
    if wanted.regex is not None:
        check_parts(parts_in(wanted.regex))
        return {"lark_grammar": f"start: /{regex_to_lark(wanted.regex)}/" if wanted.regex else 'start: ""'}
    if wanted.grammar is not None:
        return {"lark_grammar": _lark(wanted.grammar)}
    return {"json_schema": enforced(str(wanted.json or '{"type": "object"}'))}
