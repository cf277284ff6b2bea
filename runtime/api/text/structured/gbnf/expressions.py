"""A grammar as a graph of expressions. A rule is one node that all its references share, so recursion is a cycle."""

import sys
from contextlib import suppress
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter


@dataclass(eq=False)
class Node:
    children: list["Node"] = field(default_factory=list)

    @property
    def is_counted(self) -> bool:
        """Whether the node is a repeat other than `*`, `+` and `?`."""
        return isinstance(self, Repeat) and (self.least > 1 or self.most not in (1, None))


@dataclass(eq=False)
class Characters(Node):
    """Matches one character."""

    ranges: list[range] = field(default_factory=list)  # Code points, in order and disjoint.


class Concatenation(Node):
    """Matches its children in turn. With none, it matches the empty text."""


class Alternation(Node):
    """Matches any of its children."""


class Rule(Node):
    """Matches its one child, which it gets when its definition is read."""


@dataclass(eq=False)
class Repeat(Node):
    """Matches its one child several times."""

    least: int = 0
    most: int | None = None


def complement(ranges: list[range]) -> list[range]:
    """The code points that are in none of the ranges, which may overlap and come in any order."""
    gaps, start = [], 0
    for each in sorted(ranges, key=lambda each: each.start):
        gaps.append(range(start, min(each.start, sys.maxunicode + 1)))
        start = max(start, each.stop)
    return [gap for gap in (*gaps, range(start, sys.maxunicode + 1)) if gap]


def nodes_of(root: Node) -> list[Node]:
    """All the nodes that the root reaches, breadth first, starting with the root."""
    nodes, seen = [root], {root}
    for node in nodes:
        nodes += [child for child in dict.fromkeys(node.children) if child not in seen]
        seen.update(node.children)
    return nodes


def regular_among(nodes: list[Node]) -> list[Node]:
    """The nodes that reach no recursion, with children before their parents."""
    inner = [node for node in nodes if node.children]
    sorter = TopologicalSorter({node: [child for child in node.children if child.children] for node in inner})
    with suppress(CycleError):  # The sorter still gives every node that no cycle holds up.
        sorter.prepare()
    regular = [node for node in nodes if not node.children]
    while ready := sorter.get_ready():
        sorter.done(*ready)
        regular += ready
    return regular
