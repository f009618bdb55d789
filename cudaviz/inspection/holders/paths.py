"""From the graph to words: the path to an object, and the statements that let go of it."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import pairwise
from types import FrameType, TracebackType
from typing import NamedTuple

import numpy as np

from cudaviz._util.heap_scan import is_a, of_class
from cudaviz.inspection.holders.graph import Graph
from cudaviz.inspection.holders.scopes import Scope, library_of
from cudaviz.inspection.holders.steps import (
    DELETE,
    OPAQUE,
    Step,
    attribute_step,
    is_name,
    steps_from,
)
from cudaviz.trace.columns import Ints, Mask

# A path of more steps ends early. Nobody could read it, and Python could hardly compile it.
_LONGEST_PATH = 120
# With more references than this, a fix drops their containers instead.
_MOST_STATEMENTS = 12
# Beyond this many references above a block, its fix drops the variables that lead there.
MOST_REFERENCES = 20_000
# Naming every item of a container pays only if many are asked for.
_LARGE_CONTAINER = 50_000
_FEW_ITEMS = 3


class Place(NamedTuple):
    """One way to reach an object."""

    scope: Scope
    rank: int
    path: str
    depth: int
    # The statement that removes the last step, if there is one.
    drop: str | None = None
    # Set once the path has ended early: the type of the object that it names.
    inside: str | None = None
    # The call whose finished frame is the last on the way, if any.
    function: str | None = None
    in_traceback: bool = False
    # The node whose `__dict__` this object is.
    namespace_of: int | None = None
    # As in `Step`. A detour anywhere on the way counts.
    is_detour: bool = False
    is_sealed: bool = False
    is_cell: bool = False


class Holding(NamedTuple):
    """Everything that must let go before some objects are freed."""

    places: tuple[Place, ...] = ()
    # Nodes that no scope reaches: garbage, or held by native code.
    strays: frozenset[int] = frozenset()
    # The containers that must go whole may refer to each other, and so need the collector.
    has_cycle: bool = False

    def __or__(self, other: "Holding") -> "Holding":
        has_cycle = self.has_cycle or other.has_cycle
        return Holding(self.places + other.places, self.strays | other.strays, has_cycle)


class Paths:
    """The shortest path from the best-ranked scope to everything that leads to `targets`."""

    def __init__(self, graph: Graph, ranks: list[list[Scope]], targets: list[int]) -> None:
        self._graph = graph
        leads = graph.leading_to(targets)
        self._children = graph.children_among(leads)
        self._reached = np.zeros(len(leads), dtype=bool)
        self._came_from = np.full(len(leads), -1)
        self._places: dict[int, Place] = {}
        self._steps: dict[int, dict[int, list[Step]]] = {}
        self._single_lookups: Counter[int] = Counter()
        self._holdings: dict[frozenset[int], Holding] = {}
        roots = iter(graph.roots.tolist())
        for rank, scopes in enumerate(ranks):
            nodes = {next(roots): scope for scope in scopes}
            nodes = {node: scope for node, scope in nodes.items() if leads[node]}
            self._places |= {node: Place(scope, rank, "", 0) for node, scope in nodes.items()}
            self._children.spread(list(nodes), self._reached, self._came_from)
            self._take_detours(leads)

    def _take_detours(self, leads: Mask) -> None:
        parents, children = self._graph.detours.T
        is_open = self._reached[parents] & leads[children] & ~self._reached[children]
        if is_open.any():
            self._children.spread(children[is_open].tolist(), self._reached, self._came_from)
            self._came_from[children[is_open]] = parents[is_open]

    def children(self, node: int) -> Ints:
        """Those that lead to a target."""
        return self._children.of(node)

    def is_reached(self, node: int) -> bool:
        return bool(self._reached[node])

    def came_from(self, node: int) -> Ints:
        """The one parent on the best way to a node that a scope reaches."""
        return self._came_from[node : node + 1]

    def way_up(self, node: int) -> Iterator[int]:
        """The nodes on the best way to a node, from its parent up. It has none if unreached."""
        while (node := self._came_from.item(node)) >= 0:
            yield node

    def place(self, node: int) -> Place:
        """The best way to a node that a scope reaches."""
        way, came_from = [node], self._came_from.item
        while way[-1] not in self._places:
            way.append(came_from(way[-1]))
        way.reverse()
        for parent, child in pairwise(way[:MOST_REFERENCES]):
            self._places[child] = self.places_through(parent, child)[0]
        # Further down a long chain the path has ended, and nothing more changes.
        if rest := way[MOST_REFERENCES:]:
            self._places |= dict.fromkeys(rest, self._places[way[MOST_REFERENCES - 1]])
        return self._places[node]

    def places_through(self, parent: int, child: int) -> list[Place]:
        """One for each reference that `parent` has to `child`."""
        start = self._places.get(parent) or self.place(parent)
        steps = [OPAQUE] if start.inside else self._steps_to(child, parent, start)
        return [self._follow(start, parent, step) for step in steps]

    def holding_above(self, nodes: Iterable[int]) -> Holding:
        """What keeps these containers, climbing until each reference can be dropped."""
        first = level = frozenset(nodes)
        seen, places, strays = set(level), [], set()
        known, has_cycle, references = Holding(), False, 0
        while level:
            if level in self._holdings:
                known = self._holdings[level]
                break
            parents = {node: self._graph.parents(node) for node in level}
            references += sum(map(len, parents.values()))
            if references > MOST_REFERENCES:
                known = self._holding_by_scopes(level)
                break
            strays |= {node for node in level if not self._reached[node]}
            edges = [(parent, node) for node, each in parents.items() for parent in each.tolist()]
            named, above = self.split(edges)
            places += named
            has_cycle |= not above.isdisjoint(seen)
            level = frozenset(above - seen)
            seen |= level
        self._holdings[first] = Holding(tuple(places), frozenset(strays), has_cycle) | known
        return self._holdings[first]

    def split(self, edges: list[tuple[int, int]]) -> tuple[list[Place], set[int]]:
        """The references that a statement can drop, and the parents that must go whole."""
        places, above = [], set()
        are_few = len(edges) <= _MOST_STATEMENTS
        for parent, child in dict.fromkeys(edges):
            is_scope = self._came_from[parent] < 0
            if self._reached[parent] and (is_scope or are_few):
                found = self.places_through(parent, child)
                if is_scope or all(place.drop for place in found):
                    places += found
                    continue
            above.add(parent)
        return places, above

    def _holding_by_scopes(self, nodes: frozenset[int]) -> Holding:
        leads = self._graph.leading_to(list(nodes))
        roots = self._graph.roots[leads[self._graph.roots]].tolist()
        places = [
            place
            for root in roots
            for child in self._children.of(root).tolist()
            if leads[child]
            for place in self.places_through(root, child)
        ]
        strays = np.flatnonzero(leads & ~self._reached)[:MOST_REFERENCES]
        return Holding(tuple(places), frozenset(strays.tolist()), has_cycle=True)

    def _steps_to(self, child: int, parent: int, start: Place) -> list[Step]:
        if start.is_cell:
            return [Step("")]
        if links := self._graph.links.get((parent, child)):
            return [
                Step(link.suffix, link.drop, link.opening, False, link.is_detour, link.seals)
                for link in links
            ]
        steps = self._steps.get(parent)
        if steps is None:
            children = self._children.of(parent)
            self._single_lookups[parent] += 1
            if len(children) > _LARGE_CONTAINER and self._single_lookups[parent] <= _FEW_ITEMS:
                steps = self._steps_among([child], parent, start)
            else:
                steps = self._steps[parent] = self._steps_among(children.tolist(), parent, start)
        return steps.get(child, [OPAQUE])

    def _steps_among(self, nodes: list[int], parent: int, start: Place) -> dict[int, list[Step]]:
        objects = self._graph.objects
        children = {id(objects[child]): child for child in nodes}
        found: Iterable[tuple[int, Step]]
        if start.depth and start.namespace_of is None:
            found = steps_from(objects[parent], children)
        else:
            found = [
                (id(value), self._name_step(start, name))
                for name, value in list(objects[parent].items())
                if id(value) in children
            ]
        steps: dict[int, list[Step]] = {}
        for key, step in found:
            steps.setdefault(children[key], []).append(step)
        return steps

    def _name_step(self, start: Place, name: object) -> Step:
        if start.namespace_of is not None:
            return attribute_step(self._graph.objects[start.namespace_of], name)
        if start.scope.release or is_name(name):
            return Step(f"{start.scope.prefix}{name}", DELETE)
        return Step(f"globals()[{name!r}]", DELETE) if type(name) is str else Step("globals()")

    def _follow(self, start: Place, parent: int, step: Step) -> Place:
        scope, value = start.scope, self._graph.objects[parent]
        path, inside = start.path, start.inside
        # A plan cache is addressed as a whole.
        is_whole = start.depth >= (1 if scope.kind == "fft_plan" else _LONGEST_PATH)
        if step.suffix is not None and not is_whole:
            path = f"{step.opening}{path}{step.suffix}"
        elif inside is None:
            owner = parent if start.namespace_of is None else start.namespace_of
            inside = of_class(type(self._graph.objects[owner]), "__name__")
        drop = scope.release
        if step.drop and not (drop or scope.library or is_whole or start.is_sealed):
            drop = step.drop.format(path=path, parent=start.path)
        return Place(
            *(scope, start.rank, path, start.depth + 1, drop, inside),
            function=_call_of(value) if type(value) is FrameType else start.function,
            in_traceback=start.in_traceback or is_a(value, TracebackType),
            namespace_of=parent if step.is_namespace and inside is None else None,
            is_detour=start.is_detour or step.is_detour,
            is_sealed=step.seals,
            is_cell=step.is_cell,
        )


def preference(place: Place) -> tuple[int, bool, bool]:
    """In one traceback, a local of the user's comes before a library's frame."""
    return place.rank, place.in_traceback and place.inside is not None, place.is_detour


def plainness(place: Place) -> tuple[int, int, str]:
    """Names keep their order. Among items, `rows[2]` comes before `rows[3]` and `rows[10]`."""
    path = place.path if place.depth > 1 else ""
    return place.depth, len(path), path


def _call_of(frame: FrameType) -> str:
    package = library_of(frame)
    return f"{frame.f_code.co_name}()" + (f" in {package}" if package else "")
