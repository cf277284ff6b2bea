"""Chooses which of a grammar's expressions are terminals, and writes it as Lark."""

from collections import defaultdict
from typing import TypeGuard

from runtime.api.structured.gbnf.conflicts import Automaton, TooManySteps
from runtime.api.structured.gbnf.expressions import Alternation, Characters, Node, Repeat, nodes_of, regular_among
from runtime.api.structured.gbnf.runs import separate_runs


def _rules(nodes: list[Node], runs: set[Node]) -> set[Node]:
    """The nodes that cannot be terminals."""
    regular = regular_among(nodes)
    rules = set(nodes).difference(regular)
    if not rules:
        return rules
    # A node is split into smaller terminals if one of its children is, or one that it conflicts with.
    split_with = defaultdict(set)
    for node in nodes:
        for child in node.children:
            split_with[child].add(node)
    try:
        automaton = Automaton(regular, [node for node in reversed(nodes) if node in rules], runs)
        for first, *others in automaton.conflicts(nodes[0]):
            split_with[first].update(others)
            for other in others:
                split_with[other].add(first)
    except TooManySteps:  # a terminal for each character is slower, and has the same sentences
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


def _literal(text: str) -> str:
    return "/" + "".join(rf"\x{{{ord(each):x}}}" for each in text) + "/" if text else '""'


def lark_of(root: Node) -> str:
    runs = separate_runs(regular_among(nodes_of(root)))
    nodes = nodes_of(root)
    rules = _rules(nodes, runs)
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
        return _literal(text) if is_literal else " ".join(map(reference, node.children))

    return "\n".join([f"start: {names[root]}", *(f"{names[node]}: {body(node)}" for node in named)])
