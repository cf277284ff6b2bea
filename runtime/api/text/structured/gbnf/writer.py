"""Writes a graph of expressions as Lark.

An Earley parser keeps an item for each place at which an open rule may have begun. In `([a-z]+ " "?)*` the inner repeat
may begin at any letter, so as a rule of its own it would slow every mask as the output grows. A repeat that could not
be a terminal is therefore inlined, in left-linear rules that all begin where the outer rule does:

    outer: "" | inner " "?
    inner: outer /[a-z]/ | inner /[a-z]/
"""

from itertools import count
from typing import TypeGuard

from runtime.api.text.structured.gbnf import expressions
from runtime.api.text.structured.gbnf.expressions import Alternation, Characters, Concatenation, Node, Repeat
from runtime.api.text.structured.gbnf.terminals import nonterminals, separate_runs

# Past these limits an expression stays a rule of its own, which has the same sentences.
_MAX_INLINED = 2000
_MAX_INLINING_DEPTH = 32
_EMPTY = '""'


def lark_of(root: Node) -> str:
    return _Writer(root).grammar()


def _is_one_character(node: Node) -> TypeGuard[Characters]:
    return isinstance(node, Characters) and len(node.ranges) == len(node.ranges[0]) == 1


def _character_class(node: Characters) -> str:
    return "/[" + "".join(rf"\x{{{each[0]:x}}}-\x{{{each[-1]:x}}}" for each in node.ranges) + "]/"


def _literal(text: str) -> str:
    return "/" + "".join(rf"\x{{{ord(each):x}}}" for each in text) + "/" if text else _EMPTY


def _to_inline(nodes: list[Node], regular: list[Node], rules: set[Node]) -> set[Node]:
    """The repeats that are rules without being recursive, and the expressions that lead from an outer rule to them."""
    inlined: set[Node] = set()
    for node in regular:
        is_unbounded = isinstance(node, Repeat) and node.most is None
        if node in rules and not node.is_counted and (is_unbounded or inlined.intersection(node.children)):
            inlined.add(node)
    recursive = rules.difference(regular)
    choices = {node for node in recursive if not isinstance(node, Concatenation | Repeat)}
    for node in reversed(nodes):
        if node in choices and inlined.intersection(node.children):
            inlined.add(node)
    return inlined


class _Writer:
    def __init__(self, root: Node) -> None:
        runs = separate_runs(expressions.regular_among(expressions.nodes_of(root)))
        nodes = expressions.nodes_of(root)  # Separating the runs has added nodes.
        regular = expressions.regular_among(nodes)
        self._root = root
        self._rules = nonterminals(nodes, regular, runs)
        self._inlined = _to_inline(nodes, regular, self._rules)
        self._numbers = count()
        self._names: dict[Node, str] = {}
        self._referenced: list[Node] = []
        self._left_linear: dict[str, str] = {}  # The body of each rule that inlining has made, by its name.

    def grammar(self) -> str:
        bodies = {"start": self._reference(self._root)}
        for node in self._referenced:  # The list grows as bodies are written.
            bodies[self._names[node]] = self._body(node)
        return "\n".join(f"{name}: {body}" for name, body in (bodies | self._left_linear).items())

    def _reference(self, node: Node) -> str:
        if isinstance(node, Characters):
            return _character_class(node)
        if node not in self._names:
            kind = "rule" if node in self._rules else "TERMINAL"  # Lark tells rules from terminals by case.
            self._names[node] = f"{kind}_{next(self._numbers)}"
            self._referenced.append(node)
        return self._names[node]

    def _body(self, node: Node) -> str:
        if self._inlined.intersection(node.children) and not node.is_counted:
            return self._inline(node, _EMPTY, depth=0)
        if isinstance(node, Repeat):
            return f"{self._reference(node.children[0])}{{{node.least},{node.most or ''}}}"
        if isinstance(node, Alternation):
            return " | ".join(map(self._reference, node.children))
        text = "".join(chr(child.ranges[0].start) for child in node.children if _is_one_character(child))
        is_literal = len(text) == len(node.children) and (node not in self._rules or not text)
        return _literal(text) if is_literal else " ".join(map(self._reference, node.children))

    def _new_rule(self, body: str) -> str:
        name = f"prefix_{next(self._numbers)}"
        self._left_linear[name] = body
        return name

    def _after(self, before: str, node: Node, depth: int) -> str:
        """Lark for a text of `before` and then one of the node."""
        if node in self._inlined and depth < _MAX_INLINING_DEPTH and len(self._left_linear) < _MAX_INLINED:
            return self._inline(node, self._new_rule(before), depth + 1)
        return f"{before} {self._reference(node)}"

    def _inline(self, node: Node, before: str, depth: int) -> str:
        """Lark for a text of `before` and then one of the node, which is written out in terms of its children."""
        if isinstance(node, Alternation):
            return self._new_rule(" | ".join(self._after(before, child, depth) for child in node.children))
        if isinstance(node, Repeat):
            start = self._new_rule(before)
            end = self._new_rule(self._after(start, node.children[0], depth))
            if node.most is None:
                self._left_linear[start] += f" | {end}"
            return end if node.least else self._new_rule(f"{before} | {end}")
        for child in node.children:
            before = self._after(before, child, depth)
        return before
