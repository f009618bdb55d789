"""Looking at every Python object without running any of its code.

`isinstance`, `getattr`, `vars`, `==` and `hash` can all call a user's methods, and reading a lazy
module's attributes imports it. The helpers here go through the built-in types' own descriptors.
"""

import gc
import sys
from collections.abc import Iterable, Iterator
from itertools import chain, compress, repeat, starmap
from operator import is_not
from types import CellType, GetSetDescriptorType, MemberDescriptorType, NoneType
from typing import Any

import numpy as np
from numpy.typing import NDArray

_is_subclass = type.__subclasscheck__


class HeapScan:
    """The objects that the garbage collector tracks, but for tuples. It keeps them all alive."""

    def __init__(self) -> None:
        self.objects: list[Any] = _tracked_objects()
        self._type_ids = ids_of(map(type, self.objects)).copy()
        # Counting itself would make a cycle, which would keep the user's arrays after it. So would
        # a caller's variable that is still empty, and that a closure shares.
        cells = self.positions_of(CellType).tolist()
        is_empty = map(CellType().__eq__, map(self.objects.__getitem__, cells))
        for position in (*self.positions_of(HeapScan).tolist(), *compress(cells, is_empty)):
            self.objects[position] = None
            self._type_ids[position] = id(NoneType)

    def positions_of(self, *classes: type | None) -> NDArray[np.int64]:
        """Where the instances of `classes` are in `objects`. None stands for a missing class."""
        if len(self._type_ids) < len(self.objects):
            added = ids_of(map(type, self.objects[len(self._type_ids) :]))
            self._type_ids = np.concatenate((self._type_ids, added))
        family = [each for cls in classes if cls is not None for each in with_subclasses(cls)]
        return np.flatnonzero(np.isin(self._type_ids, ids_of(family)))

    def of_type(self, *classes: type | None) -> list[Any]:
        return [self.objects[position] for position in self.positions_of(*classes).tolist()]

    def items_of(self, *classes: type | None) -> list[tuple[int, Any]]:
        """Each instance with its position."""
        return [(at, self.objects[at]) for at in self.positions_of(*classes).tolist()]

    def include(self, objects: list[Any]) -> NDArray[np.int64]:
        """Where these are in `objects`, which gains those that it lacks."""
        if not objects:
            return np.empty(0, np.int64)
        ids, firsts, inverse = np.unique(ids_of(objects), return_index=True, return_inverse=True)
        known = ids_of(self.objects)
        present = np.flatnonzero(np.isin(known, ids))
        positions = np.full(len(ids), -1, np.int64)
        positions[np.searchsorted(ids, known[present])] = present
        missing = np.flatnonzero(positions < 0)
        positions[missing] = len(self.objects) + np.arange(len(missing))
        self.objects += map(objects.__getitem__, firsts[missing].tolist())
        return positions[inverse]


def ids_of(objects: Iterable[Any]) -> NDArray[np.int64]:
    """The `id` of each. An object array holds just these, so no Python integers are made."""
    array = objects if type(objects) is np.ndarray else np.fromiter(objects, dtype=object)
    return np.frombuffer(array.tobytes(), dtype=np.int64)


def is_a(value: object, *classes: type | None) -> bool:
    kind = type(value)
    for cls in classes:  # noqa: SIM110  (a generator would triple the cost of this hot function)
        if cls is not None and _is_subclass(cls, kind):
            return True
    return False


def of_class(cls: type, name: str) -> Any:
    """`__name__`, `__mro__` and the like, whatever the metaclass says."""
    return type.__dict__[name].__get__(cls)


def attributes_of(value: object) -> dict[Any, Any]:
    """The object's own `__dict__`, or an empty one."""
    for cls in of_class(type(value), "__mro__"):
        descriptor = of_class(cls, "__dict__").get("__dict__")
        if is_a(descriptor, GetSetDescriptorType, MemberDescriptorType):
            try:
                found = descriptor.__get__(value)
            except (AttributeError, TypeError):
                break
            return found if type(found) is dict else {}
    return {}


def loaded(module: str, name: str) -> Any:
    """A module's global, or None if that would take an import."""
    return attributes_of(sys.modules.get(module)).get(name)


def _tracked_objects() -> list[Any]:
    # Another thread may be filling a tuple, and raises SystemError if it finds a second reference
    # to it. These iterators list, sift and let go in one native call, which keeps the GIL.
    everything: list[Any] = []
    fill = map(everything.extend, starmap(gc.get_objects, [()]))
    sifted = compress(everything, map(is_not, map(type, everything), repeat(tuple)))
    let_go = starmap(everything.clear, [()])
    steps = chain(filter(None, fill), sifted, filter(None, let_go))
    objects: list[Any] = np.fromiter(steps, dtype=object).tolist()
    return objects


def with_subclasses(cls: type) -> Iterator[type]:
    yield cls
    subclasses: list[type] = type.__subclasses__(cls)
    for subclass in subclasses:
        yield from with_subclasses(subclass)
