"""Chooses which of a grammar's expressions are terminals."""

from collections import defaultdict

from runtime.api.text.structured.gbnf.conflicts import Automaton, TooManySteps
from runtime.api.text.structured.gbnf.expressions import Characters, Node, regular_among


def nonterminals(nodes: list[Node], runs: set[Node]) -> set[Node]:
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
