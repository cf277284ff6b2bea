"""The grammar of an answer, from the schema, regex, choice or grammar that a request gives."""

import json
import re
from functools import lru_cache
from typing import Any

from runtime.api.structured.depth import check_parts, parts_in
from runtime.api.structured.gbnf import is_gbnf, parse_gbnf
from runtime.api.structured.schemas import enforced
from runtime.api.structured.terminals import lark_of
from runtime.engine.params import StructuredOutputsParams, shown

# In both patterns a closing mark is optional, so that text which lacks one is still scanned only once.
_LARK_TOKEN = re.compile(
    r"""(?P<space>(?:^[ \t]*+)?(?://|\#)[^\n]* | ^[ \t]++\r?$)  # a comment, or a blank line
    | "(?:\\.|[^"\\\n])*+"?                                     # a string
    | <[^<>\s]*+>                                               # a special token
    | /(?P<regex>(?:\\.|[^/\\\n])++)/?
    | ^[ \t]*+(?P<name>[?!]*+[\w-]++)\.-?[0-9]++(?=\s*:)        # a name with a priority
    | ^[ \t]*+[\w-]++\[[^\]\n]*\b(?:lazy|suffix)\b[^\n]*        # a rule that llguidance matches lazily
    """,
    re.MULTILINE | re.VERBOSE,
)
_ESCAPE_OR_CLASS = re.compile(r"\\[pPxu]\{\w*+\}|\\.|\[(?:\\.|[^\]\\])*+\]?")


def quoted(text: str) -> str:
    """The text as a string literal of Lark."""
    return json.dumps(text, ensure_ascii=False)


def _fit_lark_token(token: re.Match[str]) -> str:
    """Comments and priorities change no sentence, and are dropped since llguidance does not take them everywhere."""
    if token["regex"] and re.search(r"[*+?}]\?", _ESCAPE_OR_CLASS.sub("x", token["regex"])):
        raise ValueError(
            f"the grammar's regex {shown(token['regex'])} has a lazy repeat, which would be matched greedily; "
            'exclude what ends it, as in /"[^"]*"/'
        )
    return "" if token["space"] else token["name"] or token[0]


@lru_cache(maxsize=64)  # a large GBNF grammar takes a second, and a job gives it with every row
def _lark(grammar: str) -> str:
    """A grammar in either dialect, as Lark that llguidance reads with the same meaning."""
    check_parts(parts_in(grammar))
    grammar = grammar.removeprefix("\ufeff")  # as some editors save a file
    return lark_of(parse_gbnf(grammar)) if is_gbnf(grammar) else _LARK_TOKEN.sub(_fit_lark_token, grammar)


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
