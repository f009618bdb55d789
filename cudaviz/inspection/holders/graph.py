"""Who refers to whom in the whole heap, as arrays, and the live blocks in it."""

import sys
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cudaviz._util.heap_scan import HeapScan, is_a, loaded, with_subclasses
from cudaviz.capture import _native
from cudaviz.capture.sources.cupy.objects import array_type, device_blocks, memory_name
from cudaviz.capture.sources.numpy import POOL as NUMPY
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


@dataclass
class LiveBlock:
    pool: str
    device: int | None
    addr: int
    bytes: int
    # Its memory, pointers and arrays. A path ends where it meets one of them.
    nodes: set[int] = field(default_factory=set)


def find_device_blocks(graph: Graph) -> list[LiveBlock]:
    memories = graph.scan.positions_of(memory_name("BaseMemory")).tolist()
    # The memory of a pool's segment has no parent here, as chunks are muted.
    memories = [node for node in memories if len(graph.parents(node))]
    wrappers = [
        _Wrappers(graph, memory_name("MemoryPointer"), "mem"),
        _Wrappers(graph, loaded("cupy._core.core", "_ndarray_base"), "data"),
    ]
    blocks = []
    for block in device_blocks(graph.objects[node] for node in memories):
        nodes = [memories[member] for member in block.members]
        for wrapper in wrappers:
            nodes += wrapper.around(nodes)
        blocks.append(LiveBlock(block.pool, block.device, block.addr, block.bytes, set(nodes)))
    return blocks


def find_host_blocks(graph: Graph) -> list[LiveBlock]:
    blocks, viewers = [], _Wrappers(graph, np.ndarray, "base")
    for node in graph.scan.positions_of(np.ndarray).tolist():
        array = graph.objects[node]
        plain = np.ndarray.view(array, type=np.ndarray)
        if plain.nbytes and np.ndarray.flags.__get__(array).owndata:
            nodes = views = [node]
            while views := viewers.around(views):
                nodes = nodes + views
            addr = plain.__array_interface__["data"][0]
            blocks.append(LiveBlock(str(NUMPY.name), None, addr, plain.nbytes, set(nodes)))
    return blocks


def contents_of(block: LiveBlock, graph: Graph) -> dict[str, Any]:
    """The shape and dtype of the array that owns a block, if one does."""
    for value in (graph.objects[node] for node in sorted(block.nodes)):
        if view_bytes(value) is not None:
            continue
        if is_a(value, np.ndarray):
            shape, dtype = np.ndarray.shape.__get__(value), _array_dtype(value)
        elif is_a(value, loaded("cupy._core.core", "_ndarray_base")):
            shape, dtype = array_type(value)
        else:
            continue
        return dict(shape=list(shape), dtype=dtype.name, workspace=False)
    return {}


def view_bytes(value: Any) -> int | None:
    """How many bytes a view shows. None for anything that is not a view."""
    for cls in (np.ndarray, loaded("cupy._core.core", "_ndarray_base")):
        if is_a(value, cls) and cls.base.__get__(value) is not None:
            return int(cls.nbytes.__get__(value))
    return None


class _Wrappers:
    """The instances of a class, each of which stands for what one of its attributes holds."""

    def __init__(self, graph: Graph, cls: type | None, attribute: str) -> None:
        self._around: dict[int, list[int]] = {}
        self._objects = graph.objects
        for node in graph.scan.positions_of(cls).tolist():
            wrapped = getattr(cls, attribute).__get__(self._objects[node])
            self._around.setdefault(id(wrapped), []).append(node)

    def around(self, nodes: list[int]) -> list[int]:
        return [each for node in nodes for each in self._around.get(id(self._objects[node]), ())]
