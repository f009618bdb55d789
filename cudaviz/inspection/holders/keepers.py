"""Which arrays keep a block through their autograd graphs, and how to part them from those."""

from collections import defaultdict
from collections.abc import Collection, Container, Iterable

from cudaviz.inspection.holders.fixes import COLLECT, statements
from cudaviz.inspection.holders.graph import Graph
from cudaviz.inspection.holders.paths import Paths, plainness, preference
from cudaviz.inspection.libraries import LIBRARIES
from cudaviz.inspection.library import Keeper
from cudaviz.trace.holders import as_loop, family_of

# Each loss of a recurrent model keeps all earlier steps. To list them all would take quadratic
# time, so beyond this many keepers a node knows only their families.
_MOST_KEEPERS = 6


class Keepers:
    """A keeper is an object that a scope reaches, and from which an autograd graph leads on.

    A family is the keepers whose paths differ only in their items, as those of one list do.
    """

    def __init__(self, graph: Graph, paths: Paths) -> None:
        self._graph, self._paths = graph, paths
        self._keepers: defaultdict[int, list[int]] = defaultdict(list)
        self._families: defaultdict[int, set[str]] = defaultdict(set)
        self._members: defaultdict[str, list[int]] = defaultdict(list)
        self._family: dict[int, str] = {}
        self._garbage: dict[int, int] = {}
        self._lines: dict[int | str, list[str]] = {}
        self._calls: dict[int, Keeper | None] = {}

        places = {node: paths.place(node) for node in graph.kept if paths.is_reached(node)}
        best_first = sorted(places, key=lambda n: (*preference(places[n]), *plainness(places[n])))
        self._order = {node: position for position, node in enumerate(best_first)}
        for node in best_first:
            family = self._family[node] = family_of(places[node].path)
            self._members[family].append(node)
            self._mark(node, family)
        for node in graph.kept:
            if self._is_garbage(node):
                self._mark_garbage(node)

    def of(self, nodes: Iterable[int]) -> list[int]:
        """The best few that keep any of these, the best first."""
        found = {keeper for node in nodes for keeper in self._keepers.get(node, ())}
        return sorted(found, key=self._order.__getitem__)

    def garbage_of(self, nodes: Iterable[int]) -> int | None:
        """An unreachable array whose graph keeps any of these."""
        return next((self._garbage[node] for node in nodes if node in self._garbage), None)

    def awaits_collection(self, nodes: Collection[int]) -> bool:
        """Whether any of these has a holder that neither a scope nor a graph leads to."""
        return any(
            not (parent in nodes or parent in self._keepers or self._paths.is_reached(parent))
            for node in nodes
            for parent in self._graph.parents(node).tolist()
        )

    def instead(self, keeper: int) -> str | None:
        """What to keep in its place."""
        calls = self._calls_of(keeper)
        return calls.instead if calls and not self._paths.place(keeper).inside else None

    def statements(self, nodes: Collection[int], but: Container[int] = ()) -> list[str]:
        """After these, no graph keeps the nodes. Those in `but` are dropped by other means."""
        if not self._graph.kept:
            return []
        families = {family for node in nodes for family in self._families.get(node, ())}
        covered = [
            keeper
            for keeper in self.of(nodes)
            if keeper not in but and self._family[keeper] not in families
        ]
        lines = [line for keeper in covered for line in self._of_keeper(keeper)]
        lines += [line for family in sorted(families) for line in self._of_family(family)]
        lines += [COLLECT] * (self.garbage_of(nodes) is not None)
        return lines

    def _below(self, node: int) -> list[int]:
        """The graph ends at an object that a scope reaches, which answers for what it holds."""
        if self._paths.is_reached(node):
            return []
        return [*self._graph.kept.get(node, ()), *self._paths.children(node).tolist()]

    def _mark(self, keeper: int, family: str) -> None:
        waiting = list(self._graph.kept[keeper])
        while waiting:
            node = waiting.pop()
            keepers = self._keepers[node]
            if keepers and keepers[-1] == keeper:
                continue
            if len(keepers) < _MOST_KEEPERS:
                keepers.append(keeper)
            elif family in self._families[node]:
                continue
            else:
                self._families[node].add(family)
            waiting += self._below(node)

    def _is_garbage(self, node: int) -> bool:
        graph = self._graph
        if node in self._order or node in self._keepers or not len(graph.parents(node)):
            return False
        return not any(map(graph.is_held_unseen, self._paths.holding_above([node]).strays))

    def _mark_garbage(self, keeper: int) -> None:
        waiting = list(self._graph.kept[keeper])
        while waiting:
            if (node := waiting.pop()) not in self._garbage:
                self._garbage[node] = keeper
                waiting += self._below(node)

    def _calls_of(self, keeper: int) -> Keeper | None:
        if keeper not in self._calls:
            found = (library.graph_keeper(self._graph.objects[keeper]) for library in LIBRARIES)
            self._calls[keeper] = next(filter(None, found), None)
        return self._calls[keeper]

    def _detach_of(self, keeper: int) -> str | None:
        """The call that parts it from its graph, whoever else refers to it."""
        place, calls = self._paths.place(keeper), self._calls_of(keeper)
        is_users = not (place.inside or place.scope.release or place.scope.library)
        return calls.detach if calls and is_users else None

    def _of_keeper(self, keeper: int) -> list[str]:
        if keeper not in self._lines:
            if call := self._detach_of(keeper):
                self._lines[keeper] = [f"{self._paths.place(keeper).path}{call};"]
            else:
                holding, calls = self._paths.holding_above([keeper]), self._calls_of(keeper)
                parents = filter(self._paths.is_reached, self._graph.parents(keeper)[:16].tolist())
                ways = (way for each in parents for way in self._paths.places_through(each, keeper))
                own = {way.path: calls.detached for way in ways if calls and not way.inside}
                self._lines[keeper] = statements(holding, own)
        return self._lines[keeper]

    def _of_family(self, family: str) -> list[str]:
        if family not in self._lines:
            members = self._members[family]
            if len(members) <= _MOST_KEEPERS:
                lines = [line for keeper in members for line in self._of_keeper(keeper)]
            else:
                lines = self._as_loop(members) or statements(self._paths.holding_above(members), {})
            self._lines[family] = lines
        return self._lines[family]

    def _as_loop(self, members: list[int]) -> list[str]:
        """One statement, if their paths differ in one index only."""
        calls = set(map(self._detach_of, members))
        call = calls.pop()
        paths = [self._paths.place(keeper).path for keeper in members]
        loop = call and not calls and as_loop(paths, call)
        return [loop] if loop else []
