"""The live blocks in a graph, each with the arrays and pointers that stand for it."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cudaviz._util.heap_scan import is_a, loaded
from cudaviz.capture.sources.cupy.objects import device_blocks, memory_name
from cudaviz.capture.sources.numpy import POOL as NUMPY
from cudaviz.inspection.holders.graph import Graph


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
