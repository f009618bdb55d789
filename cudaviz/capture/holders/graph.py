"""Who refers to whom, for the whole heap, as arrays."""

import gc
import sys
from itertools import repeat
from types import CodeType, NoneType, WrapperDescriptorType
from typing import Any

import numpy as np

from cudaviz.capture.census import Census, ids_of, with_subclasses
from cudaviz.trace.columns import Ints, Mask

# Referents are read for this many objects at a time, which bounds the memory of a scan.
_BATCH = 50_000
# NumPy's cost for one call is that of a Python loop over about this many nodes.
_NARROW = 32
_LEAF_TYPES = (str, int, float, complex, bool, bytes, NoneType, CodeType, WrapperDescriptorType)
_LEAF_TYPE_IDS = ids_of(_LEAF_TYPES)
_NO_ELEMENTS = np.frombuffer(b"", np.uint8)

array_base = np.ndarray.base.__get__  # type: ignore[attr-defined]
_array_dtype = np.ndarray.dtype.__get__  # type: ignore[attr-defined]


def object_elements(array: Any) -> Any:
    """The Python objects that a NumPy array owns, as a plain array. The collector misses them."""
    if _array_dtype(array).kind != "O" or array_base(array) is not None:
        return _NO_ELEMENTS
    return np.ndarray.view(array, type=np.ndarray)


class Graph:
    """Nodes are positions in `objects`.

    Nothing leads into `roots`, and nothing leads out of `muted` objects.
    """

    def __init__(self, census: Census, roots: list[Any], muted: list[Any]) -> None:
        self.census = census
        self.objects = census.objects
        tracked = ids_of(self.objects)
        self._order = np.argsort(tracked, kind="stable")
        self._tracked = tracked[self._order]
        self._untracked: dict[int, int] = {}
        self.roots = self._nodes(np.fromiter(roots, dtype=object))
        sources, targets = self._read_edges(ids_of(muted))
        kept = np.ones(len(self.objects), dtype=bool)
        kept[self.roots] = False
        kept = kept[targets]
        sources, targets = sources[kept], targets[kept]
        self._parents = Adjacency(targets, sources, len(self.objects))
        self._edges = sources, targets

    def parents(self, node: int) -> list[int]:
        """One for each reference."""
        return self._parents.of(node)

    def leading_to(self, nodes: list[int]) -> tuple[Mask, "Adjacency"]:
        """Which nodes reach one of `nodes`, and each node's children among those."""
        leads = np.zeros(len(self.objects), dtype=bool)
        self._parents.spread(nodes, leads, np.empty(len(leads), dtype=np.int64))
        sources, targets = self._edges
        inside = leads[targets]
        return leads, Adjacency(sources[inside], targets[inside], len(leads))

    def is_held_unseen(self, node: int) -> bool:
        """Whether the node has more references than the heap shows, as from native code."""
        # The two others are that of `objects` and the argument.
        return sys.getrefcount(self.objects[node]) - 2 > len(self.parents(node))

    def _read_edges(self, muted_ids: Ints) -> tuple[Ints, Ints]:
        sources, targets = [], []
        done = 0
        # Made after the census, so that it is nobody's referent but ours.
        marker_box = [object()]
        # Untracked containers and arrays join `objects` as they are met, and get their turn.
        while batch := self.objects[done : done + _BATCH]:
            for position in np.flatnonzero(np.isin(ids_of(batch), muted_ids)).tolist():
                batch[position] = None
            for position in _positions_of_arrays(batch):
                batch[position] = _array_referents(batch[position])
            # One call for the batch is far quicker than one each. A marker follows each object's.
            marked = [marker_box] * (2 * len(batch))
            marked[::2] = batch
            referents = np.fromiter(gc.get_referents(*marked), dtype=object)
            is_marker = ids_of(referents) == id(marker_box[0])
            nodes = self._nodes(referents[~is_marker])
            sources.append(done + np.cumsum(is_marker)[~is_marker][nodes >= 0])
            targets.append(nodes[nodes >= 0])
            done += len(batch)
        return np.concatenate(sources), np.concatenate(targets)

    def _nodes(self, objects: Any) -> Ints:
        """The node of each in an object array, new if need be, or -1 if it can lead nowhere."""
        ids = ids_of(objects)
        places = np.searchsorted(self._tracked, ids).clip(max=len(self._tracked) - 1)
        nodes = np.where(self._tracked[places] == ids, self._order[places], -1)
        missing = np.flatnonzero(nodes < 0)
        missing = missing[~np.isin(ids_of(map(type, objects[missing])), _LEAF_TYPE_IDS)]
        unseen, first, which = np.unique(ids[missing], return_index=True, return_inverse=True)
        keys = unseen.tolist()
        found = np.fromiter(map(self._untracked.get, keys, repeat(-1)), np.int64, len(keys))
        new = np.flatnonzero(found < 0)
        found[new] = len(self.objects) + np.arange(len(new))
        self._untracked.update(zip(unseen[new].tolist(), found[new].tolist(), strict=True))
        self.objects += objects[missing[first[new]]].tolist()
        nodes[missing] = found[which]
        return nodes


class Adjacency:
    """The edges that leave each node."""

    def __init__(self, sources: Ints, targets: Ints, nodes: int) -> None:
        self._targets = targets[np.argsort(sources, kind="stable")]
        self._starts = np.concatenate(([0], np.cumsum(np.bincount(sources, minlength=nodes))))

    def of(self, node: int) -> list[int]:
        targets: list[int] = self._targets[self._starts[node] : self._starts[node + 1]].tolist()
        return targets

    def spread(self, starts: list[int], seen: Mask, came_from: Ints) -> None:
        """Search breadth first, noting in `came_from` how each new node was reached."""
        level: Any = [node for node in dict.fromkeys(starts) if not seen[node]]
        seen[level], came_from[level] = True, -1
        while len(level):
            step = self._step_narrow if len(level) < _NARROW else self._step_wide
            level = step(level, seen, came_from)

    def _step_narrow(self, level: Any, seen: Mask, came_from: Ints) -> Any:
        reached = []
        for node in level:
            targets = self.of(node)
            if len(targets) >= _NARROW:
                reached += self._step_wide([node], seen, came_from).tolist()
                continue
            for target in targets:
                if not seen[target]:
                    seen[target], came_from[target] = True, node
                    reached.append(target)
        return reached

    def _step_wide(self, level: Any, seen: Mask, came_from: Ints) -> Any:
        level = np.asarray(level)
        firsts = self._starts[level]
        counts = self._starts[level + 1] - firsts
        edges = np.repeat(firsts - np.cumsum(counts) + counts, counts) + np.arange(counts.sum())
        sources, targets = np.repeat(level, counts), self._targets[edges]
        new = ~seen[targets]
        reached, first = np.unique(targets[new], return_index=True)
        seen[reached], came_from[reached] = True, sources[new][first]
        return reached


def _positions_of_arrays(objects: list[Any]) -> list[int]:
    are_arrays = np.isin(ids_of(map(type, objects)), ids_of(with_subclasses(np.ndarray)))
    positions: list[int] = np.flatnonzero(are_arrays).tolist()
    return positions


def _array_referents(array: Any) -> list[Any]:
    return [array_base(array), *object_elements(array).flat, *gc.get_referents(array)]
