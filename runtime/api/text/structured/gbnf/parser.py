"""Reads GBNF into a graph of expressions."""

import re
import sys
from collections.abc import Iterator
from typing import NoReturn

from runtime.api.text.structured.gbnf import expressions
from runtime.api.text.structured.gbnf.expressions import Alternation, Characters, Concatenation, Node, Repeat, Rule
from runtime.checks import shown

_MAX_NESTING = 100  # The limit on brackets within one rule.
_TAIL_DEPTH = 8  # How deep in a rule's expression a reference to the rule itself is looked for.
_SPACE = r"(?:\s|#[^\r\n]*)*+"
_NAME = r"[A-Za-z0-9_-]++"
_ESCAPE = r"\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|[tnr]|[^\w\s])"
_CHARACTER = rf"{_ESCAPE}|[^\\]"
_RULE_HEAD = rf"({_NAME}){_SPACE}::="
_LITERAL = rf'"((?:{_ESCAPE}|[^"\\])*+)"'
_CLASS = rf"\[(\^?+)((?:{_ESCAPE}|[^\]\\])*+)\]"
_COUNTS = r"\{\s*+(?=[0-9,])([0-9]{0,9})\s*+(?:(,)\s*+([0-9]{0,9})\s*+)?\}"
_CONTROLS = {"t": "\t", "n": "\n", "r": "\r"}
_REPEATS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
_SURROGATES = range(0xD800, 0xE000)  # No text has these code points.


def is_gbnf(text: str) -> bool:
    return re.match(_SPACE + _RULE_HEAD, text) is not None


def parse_gbnf(text: str) -> Node:
    """Returns the rule `root`."""
    return _Parser(text).grammar()


def _code_point(spelled: str) -> int:
    """The code point of a character, or of an escape."""
    if len(spelled) > 2:
        return int(spelled[2:], 16)
    return ord(spelled if len(spelled) == 1 else _CONTROLS.get(spelled[1], spelled[1]))


def _endings(node: Node, depth: int = 0) -> Iterator[list[Node]]:
    """The node's alternatives, each as a list of items, told apart as far as their last item shows."""
    if depth == _TAIL_DEPTH:
        yield [node]
    elif isinstance(node, Alternation):
        for child in node.children:
            yield from _endings(child, depth + 1)
    elif isinstance(node, Repeat) and (node.least, node.most) == (0, 1):
        yield from _endings(node.children[0], depth + 1)
        yield []
    elif isinstance(node, Concatenation) and node.children:
        *before, last = node.children
        prefix = [Concatenation(before)] if len(before) > 1 else before
        yield from ([*prefix, *ending] for ending in _endings(last, depth + 1))
    else:
        yield [node]


def _without_tail_recursion(rule: Node, body: Node) -> Node:
    """Rewrites `rule ::= a rule | b` as `a* b`, since right recursion slows an Earley parser with every repeat."""
    alternatives = list(_endings(body))
    loops = [each[:-1] for each in alternatives if each[-1:] == [rule]]
    exits = [each for each in alternatives if each[-1:] != [rule]]
    if not (loops and exits):
        return body
    repeated, last = (Alternation(list(map(Concatenation, each))) for each in (loops, exits))
    return Repeat([repeated], least=1) if loops == exits else Concatenation([Repeat([repeated]), last])


class _Parser:
    """Parses by recursive descent. A rule ends where the next begins, so it may span any number of lines."""

    def __init__(self, text: str) -> None:
        self._text, self._at = text, 0
        self._rules: dict[str, Node] = {}
        self._take("")  # This moves past any space and comments at the start.

    def grammar(self) -> Node:
        root = self._rule("root")
        while self._at < len(self._text):
            head = self._take(_RULE_HEAD) or self._fail("this is not GBNF")
            rule = self._rule(head[1])
            rule.children = [_without_tail_recursion(rule, self._alternation(depth=0))]
        if undefined := [name for name, rule in self._rules.items() if not rule.children]:
            raise ValueError(f"the grammar does not define the rule {shown(undefined[0])}")
        return root

    def _rule(self, name: str) -> Node:
        return self._rules.setdefault(name, Rule())

    def _take(self, pattern: str) -> re.Match[str] | None:
        """If the pattern matches here, moves past it and the space and comments after it."""
        if match := re.compile(f"(?:{pattern}){_SPACE}").match(self._text, self._at):
            self._at = match.end()
        return match

    def _fail(self, cause: str) -> NoReturn:
        line = self._text.count("\n", 0, self._at) + 1
        raise ValueError(f"line {line} of the grammar: {cause}, at {shown(self._text[self._at : self._at + 30])}")

    def _alternation(self, depth: int) -> Node:
        alternatives = [self._concatenation(depth)]
        while self._take(r"\|"):
            alternatives.append(self._concatenation(depth))
        return alternatives[0] if len(alternatives) == 1 else Alternation(alternatives)

    def _concatenation(self, depth: int) -> Node:
        items = []
        while item := self._item(depth):
            items.append(self._with_repeats(item))
        return items[0] if len(items) == 1 else Concatenation(items)

    def _item(self, depth: int) -> Node | None:
        if literal := self._take(_LITERAL):
            points = list(map(_code_point, re.findall(_CHARACTER, literal[1])))
            if any(point in _SURROGATES or point > sys.maxunicode for point in points):
                self._fail("an escape names no character")
            return Concatenation([Characters(ranges=[range(point, point + 1)]) for point in points])
        if listed := self._take(_CLASS):
            bounds = re.findall(f"({_CHARACTER})(?:-({_CHARACTER}))?", listed[2])
            ranges = [range(_code_point(low), _code_point(high or low) + 1) for low, high in bounds]
            if not all(ranges):
                self._fail("a range of characters runs backwards")
            return self._characters(expressions.complement(ranges) if listed[1] else ranges)
        if self._take(r"\."):
            return self._characters(expressions.complement([]))
        if self._take(r"\("):
            if depth == _MAX_NESTING:
                self._fail(f"brackets nest deeper than {_MAX_NESTING}")
            group = self._alternation(depth + 1)
            return group if self._take(r"\)") else self._fail("a closing bracket is missing")
        name = self._take(f"(?!{_RULE_HEAD})({_NAME})")
        return self._rule(name[2]) if name else None

    def _characters(self, ranges: list[range]) -> Characters:
        possible = expressions.complement([*expressions.complement(ranges), _SURROGATES])
        return Characters(ranges=possible) if possible else self._fail("no character can match")

    def _with_repeats(self, item: Node) -> Node:
        least: int
        most: int | None
        while True:
            if operator := self._take("([*+?])"):
                least, most = _REPEATS[operator[1]]
            elif counts := self._take(_COUNTS):
                least = int(counts[1] or 0)
                upper = counts[3] if counts[2] else counts[1]
                most = int(upper) if upper else None
            else:
                return item
            if most is not None and most < least:
                self._fail("a repeat's upper bound is below its lower one")
            item = Concatenation() if most == 0 else Repeat([item], least, most)
