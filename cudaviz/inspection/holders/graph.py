"""Who refers to whom, for the whole heap, as arrays."""

import sys
from typing import Any

import numpy as np

from cudaviz._util.heap_scan import HeapScan, with_subclasses
from cudaviz.capture import _native
from cudaviz.capture.sources.cupy.objects import memory_name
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

    Nothing leads into `roots`, and nothing leads out of `muted` objects.
    """

    def __init__(self, scan: HeapScan, roots: list[Any], muted: list[Any]) -> None:
        self.scan = scan
        self.objects = scan.objects
        owners = (cls for cls in (np.ndarray, memory_name("BaseMemory")) if cls is not None)
        leaves = [each for cls in owners for each in with_subclasses(cls)]
        self._sources, self._targets, self.roots = _native.heap_references(
            self.objects, roots, muted, leaves, lambda array: list(object_elements(array).flat)
        )
        self._parents = Adjacency(self._targets, self._sources, len(self.objects))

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
        return sys.getrefcount(self.objects[node]) - 2 > len(self.parents(node))
