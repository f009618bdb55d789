"""Numba's device arrays. It has no pool, but puts its frees off until several have gathered."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from cudaviz._util.heap_scan import HeapScan, attributes_of, is_a, loaded
from cudaviz.capture.driver import device_memory
from cudaviz.capture.sources.numba import number_of, pending_frees
from cudaviz.inspection.library import (
    CUSTOM,
    Claim,
    Contents,
    Library,
    Link,
    Memory,
    PoolFigures,
    References,
    Standing,
)

_INWARDS = ("gpu_data", "_view", "_owner")


class Numba(Library):
    name, title = "numba", "Numba"
    packages = r"numba|numba-cuda"
    empty_cache = "numba.cuda.current_context().memory_manager.deallocations.clear()"
    why_cached = "as frees that defer_cleanup() holds back"

    def references(self, scan: HeapScan) -> References:
        # These only list the allocations. The last array's finalizer takes each out.
        found = References(muted=[manager["allocations"] for _, manager in _managers(scan)])
        # Between an array and its pointer, a `__dict__` would pass for another holder.
        for value in scan.of_type(*_pointing_types()):
            found.muted.append(own := attributes_of(value))
            found.links += [
                Link(value, own[name]) for name in _INWARDS if own.get(name) is not None
            ]
        return found

    def memory(self, scan: HeapScan, devices: Sequence[int]) -> Memory:
        found = Memory(list(_pointers(scan)))
        for device, manager in _managers(scan):
            own = [
                Claim(Standing.OWNS, "numba", device, _address(pointer), pointer.size)._replace(
                    is_on_device=not is_a(pointer, _driver("ManagedMemory"))
                )
                for pointer in list(manager["allocations"].values())
                if is_a(pointer, _driver("AutoFreePointer"))
                and not is_a(pointer, _driver("MappedMemory"))
            ]
            frees = manager["deallocations"]
            pending = pending_frees(frees)
            used = sum(claim.bytes for claim in own if claim.is_on_device)
            cached = sum(size for _, size in pending)
            releasable = 0 if frees.is_disabled else cached
            found.claims += own
            found.cached += pending
            found.pools.append(PoolFigures("numba", device, None, used + cached, releasable))
        return found

    def pinned_bytes(self, scan: HeapScan) -> tuple[int, int]:
        memories = scan.of_type(_driver("PinnedMemory"), _driver("MappedMemory"))
        return sum(attributes_of(memory).get("size", 0) for memory in memories), 0

    def give_back(self, devices: Iterable[int]) -> None:
        if _driver("Context") is None:
            return
        for device, manager in list(_managers(HeapScan())):
            if device in devices:
                with device_memory.on_device(device):
                    manager["deallocations"].clear()


def _driver(name: str) -> Any:
    return loaded("numba.cuda.cudadrv.driver", name)


def _managers(scan: HeapScan) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each context's device, and the attributes of its memory manager."""
    for context in scan.of_type(_driver("Context")):
        manager = attributes_of(attributes_of(context).get("memory_manager"))
        if "allocations" in manager and "deallocations" in manager:
            yield int(context.device.id), manager


def _pointing_types() -> list[Any]:
    array = loaded("numba.cuda.cudadrv.devicearray", "DeviceNDArrayBase")
    return [array, _driver("OwnedPointer"), _driver("MemoryPointer")]


def _pointers(scan: HeapScan) -> Iterator[Claim]:
    """Arrays and pointers do not know whether their memory is Numba's, a plugin's or a tensor's."""
    for node, value in scan.items_of(*_pointing_types()):
        own, contents = attributes_of(value), None
        # The manager's list is all that holds this kind.
        if is_a(value, _driver("AutoFreePointer")):
            continue
        if "gpu_data" in own:
            size = math.prod(own["shape"]) * own["dtype"].itemsize
            contents, value = Contents(own["shape"], own["dtype"], size, copy=None), own["gpu_data"]
        try:
            if (pointer := _plain_pointer(value)) is not None:
                yield Claim(
                    *(Standing.BORROWS, CUSTOM, int(pointer.context.device.id)),
                    *(_address(pointer), pointer.size),
                    node=node,
                    contents=contents,
                )
        except ReferenceError:
            # Its context was reset, which freed it.
            continue


def _plain_pointer(value: Any) -> Any:
    """None for mapped host memory, and for what is not Numba's kind of pointer."""
    if is_a(value, _driver("MappedOwnedPointer"), _driver("MappedMemory")):
        return None
    if is_a(value, _driver("OwnedPointer")):
        return attributes_of(value).get("_view")
    return value if is_a(value, _driver("MemoryPointer")) else None


def _address(pointer: Any) -> int:
    return number_of(pointer.device_pointer)


LIBRARY = Numba()
