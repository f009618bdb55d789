"""Who refers to whom in the whole heap, as arrays, and NumPy's blocks in it."""

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from cudaviz._util.heap_scan import HeapScan, with_subclasses
from cudaviz.capture import _native
from cudaviz.capture.sources.numpy import POOL as NUMPY
from cudaviz.inspection.census import Block
from cudaviz.inspection.library import Contents, Link, References
from cudaviz.trace.columns import Ints, Mask

_NO_ELEMENTS = np.frombuffer(b"", np.uint8)

array_base = np.ndarray.base.__get__
_array_dtype = np.ndarray.dtype.__get__


def object_elements(array: Any) -> Any:
    """The Python objects that a NumPy array owns, as a plain array. The collector misses them."""
    if _array_dtype(array).kind != "O" or array_base(array) is not None:
        return _NO_ELEMENTS
    return np.ndarray.view(array, type=np.ndarray)


class Adjacency:
    """The edges that leave each node."""

    def __init__(self, sources: Ints, targets: Ints, nodes: int) -> None:
        self._starts, self._targets = _native.group_edges(sources, targets, nodes)

    def of(self, node: int) -> Ints:
        return self._targets[self._starts[node] : self._starts[node + 1]]

    def spread(self, starts: list[int], seen: Mask, came_from: Ints) -> None:
        """Search breadth first, noting in `came_from` how each new node was reached."""
        _native.spread(self._starts, self._targets, np.array(starts, np.int64), seen, came_from)


class Graph:
    """Nodes are positions in `objects`, which gains the untracked containers and arrays.

    Nothing leads into `roots`, and nothing leads out of `muted` objects. The edges of autograd
    graphs are in `kept` alone.
    """

    def __init__(
        self, scan: HeapScan, roots: list[Any], muted: list[Any], libraries: list[References]
    ) -> None:
        self.scan = scan
        self.objects = scan.objects
        links = [link for each in libraries for link in each.links]
        pairs = [link[:2] for link in links] + [pair for each in libraries for pair in each.kept]
        ends = scan.include([end for pair in pairs for end in pair]).reshape(-1, 2)
        linked, kept = ends[: len(links)], ends[len(links) :]
        owners = [np.ndarray, *(cls for each in libraries for cls in each.leaves)]
        sources, targets, self.roots = _native.heap_references(
            self.objects,
            roots,
            muted + [value for each in libraries for value in each.muted],
            [each for cls in owners for each in with_subclasses(cls)],
            lambda array: list(object_elements(array).flat),
        )
        nodes = len(self.objects)

        # Without their objects, since a reference of ours would pass for one from native code.
        self.links: dict[tuple[int, int], list[Link]] = {}
        for link, (parent, child) in zip(links, linked.tolist(), strict=True):
            self.links.setdefault((parent, child), []).append(Link(None, None, *link[2:]))
        self.kept: dict[int, list[int]] = {}
        for parent, child in kept.tolist():
            self.kept.setdefault(parent, []).append(child)
        self._times_kept = np.bincount(kept[:, 1], minlength=nodes)

        is_detour = np.array([link.is_detour for link in links], dtype=bool)
        self.detours = linked[is_detour]
        if len(ends):
            is_new = ~np.isin(sources * nodes + targets, ends[:, 0] * nodes + ends[:, 1])
            sources = np.concatenate((sources[is_new], linked[~is_detour, 0]))
            targets = np.concatenate((targets[is_new], linked[~is_detour, 1]))
        self._sources, self._targets = sources, targets
        self._parents = Adjacency(
            np.concatenate((targets, self.detours[:, 1])),
            np.concatenate((sources, self.detours[:, 0])),
            nodes,
        )

    def parents(self, node: int) -> Ints:
        """One for each reference."""
        return self._parents.of(node)

    def leading_to(self, nodes: list[int]) -> Mask:
        """Which nodes reach one of `nodes`."""
        leads = np.zeros(len(self.objects), dtype=bool)
        self._parents.spread(nodes, leads, np.empty(len(leads), dtype=np.int64))
        return leads

    def children_among(self, chosen: Mask) -> Adjacency:
        inside = chosen[self._targets]
        return Adjacency(self._sources[inside], self._targets[inside], len(chosen))

    def is_held_unseen(self, node: int) -> bool:
        """Whether the node has more references than the heap shows, as from native code."""
        # The two others are that of `objects` and the argument.
        seen = len(self.parents(node)) + self._times_kept.item(node)
        return sys.getrefcount(self.objects[node]) - 2 > seen


def host_blocks(graph: Graph) -> Iterator[Block]:
    arrays = graph.scan.positions_of(np.ndarray).tolist()
    views: dict[int, list[int]] = {}
    for node in arrays:
        views.setdefault(id(array_base(graph.objects[node])), []).append(node)
    for node in arrays:
        plain = np.ndarray.view(graph.objects[node], type=np.ndarray)
        if plain.nbytes and np.ndarray.flags.__get__(graph.objects[node]).owndata:
            nodes = [node]
            for each in nodes:
                nodes += views.get(id(graph.objects[each]), ())
            addr = plain.__array_interface__["data"][0]
            shown = {each: _contents(graph.objects[each], is_view=each != node) for each in nodes}
            yield Block(None, str(NUMPY.name), None, addr, plain.nbytes, nodes=shown)


def _contents(array: Any, is_view: bool) -> Contents | None:
    shape, size = np.ndarray.shape.__get__(array), np.ndarray.nbytes.__get__(array)
    return Contents(shape, _array_dtype(array), size, is_view)
