"""Finds the expressions that can take the same character after the same text, on the grammar's position automaton.

In the automaton a rule may return to any of its callers. So it takes more texts than the grammar does, and may find a
false conflict, but misses no true one. `terminals.py` says what a run is.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import TypeVar

from runtime.api.text.structured.gbnf.expressions import Characters, Concatenation, Node, Repeat, nodes_of

MAX_STEPS = 1_000_000
Item = TypeVar("Item")


class TooManySteps(Exception):
    """The grammar is too large or too tangled to search."""


@dataclass
class _Ends:
    """The positions at which an expression's texts can begin and end, and whether one of those texts is empty."""

    first: set[Characters] = field(default_factory=set)
    last: set[Characters] = field(default_factory=set)
    nullable: bool = False

    @property
    def both(self) -> set[Characters]:
        return self.first | self.last


@dataclass(eq=False)
class _Edge:
    """A way on from one character to the next. An edge is inside a terminal if its `owner` is."""

    owner: Node
    targets: set[Characters]


class Automaton:
    """A position is a `Characters` node, and an edge leads from one position to those that can come next."""

    def __init__(self, regular: list[Node], recursive: list[Node], runs: set[Node]) -> None:
        """Both lists have children before their parents, as far as recursion allows."""
        self._steps = 0
        self._ends: dict[Node, _Ends] = defaultdict(_Ends)
        for node in regular:
            self._update_ends(node)
        while sum(map(self._update_ends, recursive)):  # The passes go on until one changes nothing.
            pass
        nodes = [*regular, *recursive]
        self._edges_from: dict[Characters, list[_Edge]] = defaultdict(list)
        self._runs = {run for run in runs if run in self._ends}
        # Two texts of a run that can be empty may always be read as one: the first takes all, and the second nothing.
        self._optional_runs = {run for run in self._runs if self._ends[run].nullable}
        for node in nodes:
            self._add_edges(node)
        # The alphabet is cut into intervals whose characters no position tells apart.
        ranges = [each for node in nodes if isinstance(node, Characters) for each in node.ranges]
        self._cuts = sorted({bound for each in ranges for bound in (each.start, each.stop)})

    def _counted(self, items: Iterable[Item]) -> list[Item]:
        """Passes the items on, and counts each as a step of the search."""
        items = list(items)
        self._steps += 1 + len(items)
        if self._steps > MAX_STEPS:
            raise TooManySteps
        return items

    def _reachable(self, parts: list[Node]) -> Iterator[_Ends]:
        """The ends of each part that can come first, which is each up to the first part that is never empty."""
        for part in parts:
            yield self._ends[part]
            if not self._ends[part].nullable:
                return

    def _update_ends(self, node: Node) -> bool:
        """Works out the node's ends from its children's, and returns whether they changed."""
        leading = trailing = [self._ends[child] for child in node.children]
        nullable = any(each.nullable for each in leading) or (isinstance(node, Repeat) and not node.least)
        if isinstance(node, Characters):
            leading = trailing = [_Ends({node}, {node})]
        elif isinstance(node, Concatenation):
            nullable = all(each.nullable for each in leading)
            leading = list(self._reachable(node.children))
            trailing = list(self._reachable(node.children[::-1]))
        first = set(self._counted(chain.from_iterable(each.first for each in leading)))
        last = set(self._counted(chain.from_iterable(each.last for each in trailing)))
        before = self._ends[node]
        self._ends[node] = _Ends(first, last, nullable)
        return before != self._ends[node]

    def _add_edges(self, node: Node) -> None:
        """Adds the edges between the positions that the node puts next to each other."""
        if isinstance(node, Repeat) and node.most != 1:
            may_merge = node.least <= 1 and node.most is None  # Two turns of such a repeat can become one.
            merging = self._runs_through(node.children[0]) if may_merge else set()
            self._join(node, self._ends[node].last, self._ends[node].first, merging)
        elif isinstance(node, Concatenation):
            before: set[Characters] = set()
            for index, child in enumerate(node.children):
                ends = self._ends[child]
                merging = self._runs_of_a_list(node.children[index - 1], child) if index else set()
                self._join(node, before, ends.first, merging)
                before = before | ends.last if ends.nullable else ends.last

    def _join(self, owner: Node, sources: set[Characters], targets: set[Characters], merging: set[Node]) -> None:
        """Adds an edge from each source to the targets.

        Where two texts of a run may be read as one, the edge from its end back to its start belongs to the run, so that
        it is in no conflict with the run's own repeat.
        """
        whole = _Edge(owner, targets)
        edges = {source: [whole] for source in self._counted(sources)}
        for run in self._counted(merging | self._optional_runs):
            ends = self._ends[run]
            if ends.first <= targets and owner not in nodes_of(run):
                split = [_Edge(run, ends.first), _Edge(owner, targets - ends.first)]
                edges |= dict.fromkeys(ends.last & sources, split)
        for source, its_edges in edges.items():
            self._edges_from[source] += its_edges

    def _runs_through(self, node: Node) -> set[Node]:
        """The runs that can be all of the node's text, and that begin and end its texts in no other way.

        If one text of the node ends in such a run and the next begins with it, together they are a text of the node.
        """
        runs: set[Node] = set()
        elsewhere: set[Characters] = set()  # Where the node's texts begin or end other than through a run.
        seen: set[Node] = set()
        unvisited = [node]
        while unvisited:
            each = unvisited.pop()
            required = [child for child in self._counted(each.children) if not self._ends[child].nullable]
            if each in seen or (each.is_counted and each not in self._runs):
                elsewhere |= self._ends[each].both
            elif each in self._runs:
                runs.add(each)
            elif not isinstance(each, Concatenation):
                unvisited += each.children
            elif len(required) == 1:
                unvisited += required
                elsewhere.update(*(self._ends[child].both for child in each.children if child not in required))
            else:
                elsewhere |= self._ends[each].both
            seen.add(each)
        return {run for run in runs if elsewhere.isdisjoint(self._ends[run].both)}

    def _runs_of_a_list(self, item: Node, rest: Node) -> set[Node]:
        """In `item (separator item)*`, the runs through which the first two items can become one."""
        match rest:
            case Repeat(children=[Concatenation(children=[*separator, last])], least=0, most=None) if last is item:
                if not self._ends[item].nullable:
                    in_separator = set[Characters]().union(*(self._ends[each].first for each in separator))
                    return {run for run in self._runs_through(item) if in_separator.isdisjoint(self._ends[run].first)}
        return set()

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
