"""Adapts a user's Lark grammar to llguidance, which reads most of Lark as it is."""

import re

from runtime.checks import shown

# In these patterns a closing mark is optional, so that text which lacks one is still scanned only once.
_TOKEN = re.compile(
    r"""(?P<space>(?:^[ \t]*+)?(?://|\#)[^\n]* | ^[ \t]++\r?$)  # a comment, or a blank line
    | "(?:\\.|[^"\\\n])*+"?                                     # a string
    | <[^<>\s]*+>                                               # a special token
    | /(?P<regex>(?:\\.|[^/\\\n])++)/?[imsux]*+
    | ^[ \t]*+(?P<name>[?!]*+[\w-]++)\.-?[0-9]++(?=\s*:)        # a name with a priority
    """,
    re.MULTILINE | re.VERBOSE,
)
_REGEX_ATOM = re.compile(r"(?P<atom>\\[pPxu]\{\w*+\}|\\.|\[(?:\\.|[^\]\\])*+\]?|\.)(?P<repeat>[*+]|\{[0-9]*+,\})?")
_UNBOUNDED_REPEAT = re.compile(r"[*+]|,\s*\}")
_LAZY_REPEAT = re.compile(r"(?:[*+?]|\{[0-9, ]*+\})\?")
_DEFINITION_START = re.compile(r"^(?=[ \t]*+(?:%|[?!]*+[\w-]++[ \t]*+[:\[]))", re.MULTILINE)
_PLAIN_RULE = re.compile(r"\s*+[?!]*+_*+[a-z][\w-]*+\s*+:")
_LAZY_RULE = re.compile(r"\s*+[\w-]++\[[^\]]*\b(?:lazy|suffix)\b")
# An atom of a regex that surely matches more than one character.
_WIDE_ATOM = re.compile(
    r"""\. | \\[dswDSW]
    | \[\^ (?: \\x[0-7]\w(?:-\\x[0-7]\w)? | \\[\Wnrtdsw] | [^\\\[\]-] )++ \]  # a class of all but a few
    | \[ (?!\^|.*(?:&&|~~|--|\[)) .* (?:a-[fz]|A-[FZ]|[01]-9) .* \]           # a class with a usual range
    """,
    re.VERBOSE,
)


def adapted_lark(grammar: str) -> str:
    """The grammar as llguidance must be given it. Comments and priorities are dropped, as it refuses some of them."""
    grammar = _TOKEN.sub(lambda token: "" if token["space"] else token["name"] or token[0], grammar)
    definitions = _DEFINITION_START.split(grammar)
    lazy_terminals: dict[str, str] = {}  # The name of each new terminal, by its body.

    def with_lazy_meaning(token: re.Match[str]) -> str:
        if not _ends_at_first_match(token["regex"] or ""):
            return token[0]
        shortest_matches = f"{token[0]} & ~({token[0]} /(?s:.+)/)"
        return lazy_terminals.setdefault(shortest_matches, f"SHORTEST_MATCH_{len(lazy_terminals)}")

    grammar = "".join(each if _LAZY_RULE.match(each) else _TOKEN.sub(with_lazy_meaning, each) for each in definitions)
    grammar += "".join(f"\n{name}: {body}" for body, name in lazy_terminals.items())
    return grammar + '\n%llguidance {"no_forcing": true}' if any(map(_may_force_for_ever, definitions)) else grammar


def _regexes_in(definition: str) -> list[str]:
    return [token["regex"] for token in _TOKEN.finditer(definition) if token["regex"]]


def _ends_at_first_match(regex: str) -> bool:
    """Whether the regex has a lazy repeat, as `".*?"` does. llguidance would match that greedily.

    Raises ValueError unless Lark would take the shortest match, which needs all repeats lazy and text at the end.
    """
    outline = _REGEX_ATOM.sub(r"x\g<repeat>", regex).replace("(?", "(")
    if not _LAZY_REPEAT.search(outline):
        return False
    if not re.fullmatch(r"[^*+?{]*[^*+?{)\0]", _LAZY_REPEAT.sub("\0", outline)):
        raise ValueError(
            f"the grammar's regex {shown(regex)} has a lazy repeat at its end or beside a greedy one, "
            'which cannot be enforced; exclude what ends it, as in /"[^"]*"/'
        )
    return True


def _may_force_for_ever(definition: str) -> bool:
    """Whether a terminal in this definition may repeat a fixed text without limit.

    In `/a+/ "a"` the greedy lexer never leaves the first terminal, so another `a` is always forced. llguidance would
    never finish collecting those, and no limit of its own stops it. Such a grammar runs without forced tokens.
    """

    def keeping_narrow_repeats(part: re.Match[str]) -> str:
        return "x" if _WIDE_ATOM.fullmatch(part["atom"][:200]) else f"x{part['repeat'] or ''}"

    if any(_UNBOUNDED_REPEAT.search(_REGEX_ATOM.sub(keeping_narrow_repeats, each)) for each in _regexes_in(definition)):
        return True
    operators = _TOKEN.sub("x", definition)  # In a plain rule these are run by the parser, which has a limit.
    return not _PLAIN_RULE.match(definition) and bool("&" in operators or _UNBOUNDED_REPEAT.search(operators))
