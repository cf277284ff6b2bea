"""Chooses which of a grammar's expressions are terminals.

A run is an expression such as `[a-z]+`, of which two texts side by side are again one text. A greedy lexer always reads
two such texts as one. Often that loses no sentence, as in `(element | [^<]+)*`, and the run can stay a terminal. Split
into characters, it would make the grammar ambiguous at every one of them.
"""

from collections import defaultdict
from dataclasses import replace

from runtime.api.text.structured.gbnf.conflicts import Automaton, TooManySteps
from runtime.api.text.structured.gbnf.expressions import Characters, Concatenation, Node, Repeat, complement

_MAX_RUN_NODES = 200  # A run's nodes are counted with its rules written out.


def _single_characters(node: Node) -> list[range]:
    """The code points that are each a whole text of the node, as far as classes and alternatives show."""
    if isinstance(node, Characters):
        return node.ranges
    if isinstance(node, Repeat) or (isinstance(node, Concatenation) and len(node.children) != 1):
        return []
    return [each for child in node.children for each in _single_characters(child)]


def _all_characters(node: Node) -> list[range]:
    own = node.ranges if isinstance(node, Characters) else []
    return own + [each for child in node.children for each in _all_characters(child)]


def _is_run(node: Node) -> bool:
    """Whether the node repeats without limit, or ends in such a repeat of all its characters, as an identifier does."""
    match node:
        case Repeat(most=None):
            return True
        case Concatenation(children=[_, *_, Repeat(children=[repeated], most=None)]):
            return complement(_single_characters(repeated)) == complement(_all_characters(node))
    return False


def _copy(node: Node) -> Node:
    return replace(node, children=list(map(_copy, node.children)))


def separate_runs(regular: list[Node]) -> set[Node]:
    """Finds the runs, and gives each its own copy of the rules it uses, so that its positions are no other node's.

    `regular` has children before their parents.
    """
    sizes: dict[Node, int] = {}
    for node in regular:
        sizes[node] = 1 + sum(sizes[child] for child in node.children)
    runs = [node for node in regular if sizes[node] <= _MAX_RUN_NODES and _is_run(node)]
    for run in runs:
        run.children = list(map(_copy, run.children))
    return set(runs)


def nonterminals(nodes: list[Node], regular: list[Node], runs: set[Node]) -> set[Node]:
    """The nodes that cannot be terminals. `regular` are the nodes that reach no recursion."""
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
    except TooManySteps:  # A terminal for each character is slower, and has the same sentences.
        return {node for node in nodes if not isinstance(node, Characters)}
    unvisited = list(rules)
    while unvisited:
        newly_split = split_with[unvisited.pop()] - rules
        rules |= newly_split
        unvisited += newly_split
    return rules
