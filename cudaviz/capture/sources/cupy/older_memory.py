"""Tells the recorder of the memory that CuPy already held when it started."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from cudaviz._util.gc_pause import gc_paused
from cudaviz._util.heap_scan import HeapScan, attributes_of, loaded
from cudaviz.capture import _native
from cudaviz.capture.driver.device_memory import allocations_around
from cudaviz.capture.sources.cupy.allocators import ASYNC, CUPY, CUSTOM, PINNED
from cudaviz.capture.sources.cupy.objects import (
    array_type,
    device_blocks,
    device_pools,
    memory_name,
)


@dataclass
class OwnMemory:
    """What CuPy's own allocators had from the driver. Bytes are by device."""

    # Each of their allocations has one of these in it.
    addresses: list[int] = field(default_factory=list)
    pooled_bytes: Counter[int] = field(default_factory=Counter)
    async_bytes: Counter[int] = field(default_factory=Counter)


def adopt_older_memory(own: OwnMemory) -> None:
    """The hooks must be on already, so that nothing falls between the heap scan and them."""
    if not _native.cuda_is_initialised():
        return
    with gc_paused():
        scan = HeapScan()
        arrays = scan.of_type(loaded("cupy._core.core", "_ndarray_base"))
        owners = {id(a.data.mem): a for a in arrays if a.data is not None and a.base is None}
        pointers = [array.data for array in arrays] + scan.of_type(memory_name("MemoryPointer"))
        memories = list({id(each.mem): each.mem for each in pointers if each is not None}.values())
        memories = [memory for memory in memories if memory is not None]
        drawn = _drawn_from_other_libraries(scan, memories)
        pooled = _adopt_blocks(scan, memories, owners, own)
        _adopt_pools(scan, pooled, drawn, own)
        _adopt_pinned(scan)


def _drawn_from_other_libraries(scan: HeapScan, memories: list[Any]) -> Counter[int]:
    """By device. Such a block is a segment of CuPy's pool, and stops counting as a block."""
    places = [(each.device, each.addr) for each in device_blocks(memories) if each.pool == "cupy"]
    places += [
        (pool.device, each.addr) for pool in device_pools(scan) for each in pool.free_chunks()
    ]
    drawn = Counter[int]()
    for device, address in places:
        drawn[device] += _native.disown_block_at(address)
    return drawn


def _adopt_blocks(
    scan: HeapScan, memories: list[Any], owners: dict[int, Any], own: OwnMemory
) -> list[tuple[int, int]]:
    """Returns the device and address of each block that came from a pool.

    `owners` has the array that is no view, by the id of its memory.
    """
    # Unowned memory is an array's own only under a foreign allocator; else it is a tensor's.
    allocator = memory_name("get_allocator")()
    has_foreign_allocator = not isinstance(allocator, type(len))
    has_async_pool = bool(scan.of_type(memory_name("MemoryAsyncPool")))
    pooled = []
    for block in device_blocks(memories):
        memory, pool = memories[block.members[0]], _native.pool_id(block.pool)
        if type(memory) is memory_name("UnownedMemory") and not has_foreign_allocator:
            continue
        if pool == CUSTOM and _native.is_in_block(block.addr):
            continue
        place = (pool, memory.ptr, memory.size, block.device)
        contents: tuple[Any, ...] = ()
        if id(memory) in owners:
            shape, dtype = array_type(owners[id(memory)])
            contents = shape, dtype.name, dtype.itemsize
        _native.adopt(id(memory), _native.Level.block, *place, *contents)
        if pool == ASYNC:
            own.async_bytes[block.device] += memory.size
        elif pool != CUSTOM:
            own.addresses.append(block.addr)
        if pool == CUPY:
            pooled.append((block.device, block.addr))
        elif pool != ASYNC or not has_async_pool:
            _native.adopt(id(memory), _native.Level.segment, *place)
    for async_pool in scan.of_type(memory_name("MemoryAsyncPool"))[:1]:
        with suppress(RuntimeError):
            device = loaded("cupy", "cuda").runtime.getDevice()
            _native.set_total(ASYNC, device, _native.Level.segment, async_pool.total_bytes())
    return pooled


def _adopt_pools(
    scan: HeapScan, places: list[tuple[int, int]], drawn: Counter[int], own: OwnMemory
) -> None:
    pools = device_pools(scan)
    places = places + [(pool.device, chunk.addr) for pool in pools for chunk in pool.free_chunks()]
    segments = allocations_around(places)
    used, reserved, found = Counter[int](), Counter[int](), Counter[int]()
    for device, pool in pools:
        used[device] += pool.used_bytes()
        reserved[device] += pool.total_bytes()
    reserved.subtract(drawn)
    own.addresses += [address for _, address in places]
    own.pooled_bytes = reserved
    for (device, _), size in segments.items():
        found[device] += size
    for (device, start), size in segments.items():
        # A pool that draws on another allocator holds only parts of what the driver sees.
        if found[device] <= reserved[device]:
            _native.adopt(start, _native.Level.segment, CUPY, start, size, device)
    # Some blocks belong to no array, such as an FFT plan's work area.
    for device in reserved:
        _native.set_total(CUPY, device, _native.Level.block, used[device])
        _native.set_total(CUPY, device, _native.Level.segment, reserved[device])


def _adopt_pinned(scan: HeapScan) -> None:
    module = "cupy.cuda.pinned_memory"
    pointers = scan.of_type(loaded(module, "PinnedMemoryPointer"))
    plain = loaded(module, "PinnedMemory")
    owners = [memory for memory in scan.of_type(plain) if type(memory) is plain]
    for level, memories in (
        (_native.Level.segment, owners),
        (_native.Level.block, [p.mem for p in pointers]),
    ):
        for memory in memories:
            if isinstance(memory, plain) and attributes_of(memory).get("ptr"):
                _native.adopt(id(memory), level, PINNED, memory.ptr, memory.size, _native.UNKNOWN)
