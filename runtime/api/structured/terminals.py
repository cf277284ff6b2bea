"""Writes a GBNF grammar as Lark with the same sentences, by choosing which expressions are terminals.

GBNF has no lexer. llguidance has a greedy one: while any terminal can take the next character, none ends. So if
`"=" [a-z ]* " x"` is three terminals, the second swallows the third and no sentence can end. With a terminal for each
character no sentence is lost, but masks are many times slower.

So an expression is a terminal unless it is recursive, or one character could both go on inside it and begin another
terminal. That is decided on the grammar's position automaton, in which a rule may return to any of its callers. The
automaton takes more texts than the grammar does, so it can only err towards smaller terminals.
"""

import json
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from itertools import chain
from typing import TypeGuard, TypeVar

from runtime.api.structured.gbnf import Alternation, Characters, Concatenation, Node, Repeat

_MAX_STEPS = 1_000_000  # of the search for conflicts. Past that, every character is a terminal
Item = TypeVar("Item")


class _TooManySteps(Exception):
    pass


@dataclass
class _Ends:
    """The positions at which an expression's texts can begin and end, and whether one of those texts is empty."""

    first: set[Characters] = field(default_factory=set)
    last: set[Characters] = field(default_factory=set)
    nullable: bool = False


@dataclass(eq=False)
class _Edge:
    """A way on from one character to the next. It is inside a terminal if its `owner` is."""

    owner: Node
    targets: set[Characters]


class _Automaton:
    """Its positions are the grammar's `Characters` nodes."""

    def __init__(self, regular: list[Node], recursive: list[Node]) -> None:
        """Both lists have children before their parents, as far as recursion allows."""
        self._steps = 0
        self._ends: dict[Node, _Ends] = defaultdict(_Ends)
        for node in regular:
            self._update_ends(node)
        while sum(map(self._update_ends, recursive)):  # until a whole pass changes nothing
            pass
        nodes = [*regular, *recursive]
        self._edges_from: dict[Characters, list[_Edge]] = defaultdict(list)
        for node in nodes:
            for sources, targets in self._joins(node):
                edge = _Edge(node, targets)
                for source in self._counted(sources):
                    self._edges_from[source].append(edge)
        # The alphabet is cut into intervals whose characters no position tells apart.
        ranges = [each for node in nodes if isinstance(node, Characters) for each in node.ranges]
        self._cuts = sorted({bound for each in ranges for bound in (each.start, each.stop)})

    def _counted(self, items: Iterable[Item]) -> list[Item]:
        items = list(items)
        self._steps += 1 + len(items)
        if self._steps > _MAX_STEPS:
            raise _TooManySteps
        return items

    def _reachable(self, parts: list[Node]) -> Iterator[_Ends]:
        """The ends of each part that can come first: those up to one that is never empty."""
        for part in parts:
            yield self._ends[part]
            if not self._ends[part].nullable:
                return

    def _update_ends(self, node: Node) -> bool:
        """Returns whether they grew."""
        leading = trailing = [self._ends[child] for child in node.children]
        nullable = any(each.nullable for each in leading) or (isinstance(node, Repeat) and not node.least)
        if isinstance(node, Characters):
            leading = trailing = [_Ends({node}, {node})]
        elif isinstance(node, Concatenation):
            nullable = all(each.nullable for each in leading)
            leading, trailing = list(self._reachable(node.children)), list(self._reachable(node.children[::-1]))
        first = set(self._counted(chain.from_iterable(each.first for each in leading)))
        last = set(self._counted(chain.from_iterable(each.last for each in trailing)))
        before, self._ends[node] = self._ends[node], _Ends(first, last, nullable)
        return before != self._ends[node]

    def _joins(self, node: Node) -> Iterator[tuple[set[Characters], set[Characters]]]:
        """The positions that `node` puts next to each other."""
        if isinstance(node, Repeat) and node.most != 1:
            yield self._ends[node].last, self._ends[node].first
        elif isinstance(node, Concatenation):
            before: set[Characters] = set()
            for child in node.children:
                ends = self._ends[child]
                yield before, ends.first
                before = before | ends.last if ends.nullable else ends.last

    def _intervals(self, position: Characters) -> Iterator[int]:
        for each in position.ranges:
            yield from range(bisect_left(self._cuts, each.start), bisect_left(self._cuts, each.stop))

    def conflicts(self, root: Node) -> Iterator[set[Node]]:
        """Each set of expressions that can all take the same character after the same text."""
        start = frozenset([_Edge(root, self._ends[root].first)])
        seen, unvisited = {start}, [start]
        while unvisited:
            by_interval = defaultdict(list)
            for edge in unvisited.pop():
                for target in edge.targets:
                    for interval in self._counted(self._intervals(target)):
                        by_interval[interval].append((edge.owner, target))
            for moves in by_interval.values():
                yield {owner for owner, _ in moves}
                state = frozenset(self._counted(edge for _, target in moves for edge in self._edges_from[target]))
                if state not in seen:
                    seen.add(state)
                    unvisited.append(state)


def _nodes_of(root: Node) -> list[Node]:
    """Parents come before their children."""
    nodes, seen = [root], {root}
    for node in nodes:
        nodes += [child for child in dict.fromkeys(node.children) if child not in seen]
        seen.update(node.children)
    return nodes


def _regular(nodes: list[Node]) -> list[Node]:
    """The nodes that reach no recursion, with children before their parents."""
    inner = [node for node in nodes if node.children]
    sorter = TopologicalSorter({node: [child for child in node.children if child.children] for node in inner})
    with suppress(CycleError):  # the sorter still gives every node that no cycle holds up
        sorter.prepare()
    regular = [node for node in nodes if not node.children]
    while ready := sorter.get_ready():
        sorter.done(*ready)
        regular += ready
    return regular


def _rules(nodes: list[Node]) -> set[Node]:
    """The nodes that cannot be terminals."""
    regular = _regular(nodes)
    rules = set(nodes).difference(regular)
    if not rules:
        return rules
    # A node is split into smaller terminals if one of its children is, or one that it conflicts with.
    split_with = defaultdict(set)
    for node in nodes:
        for child in node.children:
            split_with[child].add(node)
    try:
        automaton = _Automaton(regular, [node for node in reversed(nodes) if node in rules])
        for first, *others in automaton.conflicts(nodes[0]):
            split_with[first].update(others)
            for other in others:
                split_with[other].add(first)
    except _TooManySteps:
        return {node for node in nodes if not isinstance(node, Characters)}
    unvisited = list(rules)
    while unvisited:
        newly_split = split_with[unvisited.pop()] - rules
        rules |= newly_split
        unvisited += newly_split
    return rules


def _is_one_character(node: Node) -> TypeGuard[Characters]:
    return isinstance(node, Characters) and len(node.ranges) == len(node.ranges[0]) == 1


def _character_class(node: Characters) -> str:
    return "/[" + "".join(rf"\x{{{each[0]:x}}}-\x{{{each[-1]:x}}}" for each in node.ranges) + "]/"


def lark_of(root: Node) -> str:
    nodes = _nodes_of(root)
    rules = _rules(nodes)
    named = [node for node in nodes if not isinstance(node, Characters)]
    # In Lark a terminal's name is in capitals.
    names = {node: f"rule_{index}" if node in rules else f"TERMINAL_{index}" for index, node in enumerate(named)}

    def reference(node: Node) -> str:
        return _character_class(node) if isinstance(node, Characters) else names[node]

    def body(node: Node) -> str:
        if isinstance(node, Repeat):
            return f"{reference(node.children[0])}{{{node.least},{node.most or ''}}}"
        if isinstance(node, Alternation):
            return " | ".join(map(reference, node.children))
        text = "".join(chr(child.ranges[0].start) for child in node.children if _is_one_character(child))
        is_literal = len(text) == len(node.children) and (node not in rules or not text)
        return json.dumps(text, ensure_ascii=False) if is_literal else " ".join(map(reference, node.children))

    return "\n".join([f"start: {names[root]}", *(f"{names[node]}: {body(node)}" for node in named)])
