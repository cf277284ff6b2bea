"""The grammar of an answer, from the schema, regex, choice or grammar that a request gives."""

import json
from typing import Any

from runtime.api.structured.depth import check_parts, parts_in
from runtime.api.structured.schemas import enforced
from runtime.engine.constraints import briefly
from runtime.engine.params import StructuredOutputsParams


def quoted(text: str) -> str:
    """The text as a string literal of Lark."""
    return json.dumps(text, ensure_ascii=False)


def answer_grammar(wanted: StructuredOutputsParams) -> dict[str, Any]:
    """The constraint as one of llguidance's grammars: `{"lark_grammar": ...}` or `{"json_schema": ...}`."""
    from llguidance import regex_to_lark
    from llguidance.gbnf_to_lark import any_to_lark

    if wanted.choice:
        return {"lark_grammar": "start: " + " | ".join(map(quoted, wanted.choice))}
    if wanted.regex is not None:
        check_parts(parts_in(wanted.regex))
        return {"lark_grammar": f"start: /{regex_to_lark(wanted.regex)}/" if wanted.regex else 'start: ""'}
    if wanted.grammar is not None:
        check_parts(parts_in(wanted.grammar))
        try:
            return {"lark_grammar": any_to_lark(wanted.grammar)}
        except Exception as error:  # the converter raises nothing more specific
            raise ValueError(f"the grammar is neither Lark nor GBNF: {briefly(str(error))}") from None
    return {"json_schema": enforced(str(wanted.json or '{"type": "object"}'))}
