"""Builds one of llguidance's grammars from rules in Lark, and from other grammars that those rules refer to.

llguidance's lexer takes the longest lexeme that can still match, and never goes back. A lazy lexeme ends as soon as it
matches, and every other lexeme that was under way is then dropped.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

ANY_TEXT = "/(?s:.*)/"  # This matches ordinary tokens only, and never a special one.


def quoted(text: str) -> str:
    """The text as a string literal of Lark."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")  # JSON does not escape DEL.


def pattern(regex: str) -> str:
    """A regex as Lark writes one."""
    from llguidance import regex_to_lark

    return f"/{regex_to_lark(regex)}/"


def lacking(text: str, marker: str) -> str:
    """Lark for a part of a lexeme: what `text` matches, unless that holds the marker."""
    return f"(({text}) & ~({ANY_TEXT} {quoted(marker)} {ANY_TEXT}))"


class GrammarWriter:
    """Collects a grammar's rules. Each method but `whole` returns Lark for use in a rule's body."""

    def __init__(self, special_tokens: Mapping[int, str]) -> None:
        self._special_ids = {text: token for token, text in special_tokens.items()}
        self._names: dict[tuple[str, str], str] = {}  # The name of each rule and lexeme, by its attribute and body.
        self._inner: dict[str, str] = {}  # The name of each inner grammar, by its JSON.

    def rule(self, body: str) -> str:
        return self._names.setdefault(("", body), f"rule_{len(self._names)}")

    def lexeme(self, body: str) -> str:
        """Names a lexeme, whose body may use `&` and `~`, as a rule's cannot."""
        return self._names.setdefault(("", body), f"LEXEME_{len(self._names)}")

    def lazy(self, body: str) -> str:
        return self._names.setdefault(("[lazy]", body), f"lazy_{len(self._names)}")

    def inner(self, grammar: dict[str, Any]) -> str:
        return "@" + self._inner.setdefault(json.dumps(grammar), f"inner_{len(self._inner)}")

    def literal(self, text: str) -> str:
        """Lark for a fixed text, in which each special token is named by its id."""
        specials = "|".join(re.escape(special) for special in self._special_ids if special in text)
        pieces = filter(None, re.split(f"({specials})", text) if specials else [text])
        return " ".join(
            f"<[{self._special_ids[each]}]>" if each in self._special_ids else quoted(each) for each in pieces
        )

    def any_special_token(self, but_those_in: str) -> str:
        """Lark for any special token that `but_those_in` does not hold, or nothing if there is none."""
        ids = ",".join(str(token) for text, token in self._special_ids.items() if text not in but_those_in)
        return f"<[{ids}]>" if ids else ""

    def up_to(self, marker: str, text: str = ANY_TEXT) -> str:
        """Text that ends with the first marker. The reply is parsed as text, so a spelled-out special token counts."""
        spelled = self.lazy(f"{text} {quoted(marker)}")
        special = min((each for each in self._special_ids if each in marker), key=marker.index, default=None)
        if special is None:
            return spelled
        before, _, after = marker.partition(special)
        return self.rule(f"{spelled} | {self.lexeme(f'{text} {quoted(before)}')} {self.literal(special + after)}")

    def whole(self, start: str) -> str:
        """The finished grammar, as the JSON that llguidance compiles."""
        rules = [f"{name}{attribute}: {body}" for (attribute, body), name in self._names.items()]
        outer = {"lark_grammar": "\n".join([f"start: {start}", *rules])}
        inner = [{"name": name, **json.loads(grammar)} for grammar, name in self._inner.items()]
        return json.dumps({"grammars": [outer, *inner]}, ensure_ascii=False)
