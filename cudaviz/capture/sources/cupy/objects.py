"""CuPy's memory, pools and plan caches, as found in a heap scan. Nothing here calls CUDA."""

import gc
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from cudaviz._util.heap_scan import HeapScan, attributes_of, is_a, loaded

POOL_OF_TYPE = {"PooledMemory": "cupy", "MemoryAsync": "async", "Memory": "unpooled"}


def memory_name(name: str) -> Any:
    """A name from `cupy.cuda.memory`, or None if CuPy is not imported."""
    return loaded("cupy.cuda.memory", name)


def array_type(array: Any) -> tuple[tuple[int, ...], Any]:
    """The shape and dtype of CuPy's array, with no property of a subclass called."""
    base = loaded("cupy._core.core", "_ndarray_base")
    return base.shape.__get__(array), base.dtype.__get__(array)


@dataclass
class DeviceBlock:
    device: int
    addr: int
    bytes: int
    pool: str
    # Positions, among the memories given, of its owner and of others that point into it.
    members: list[int] = field(default_factory=list)


def device_blocks(memories: Iterable[Any]) -> list[DeviceBlock]:
    """The blocks behind `BaseMemory` objects. One that lies in another adds no bytes."""
    base = memory_name("BaseMemory")
    pools = {id(memory_name(name)): pool for name, pool in POOL_OF_TYPE.items()}
    found = [
        DeviceBlock(
            device=base.device_id.__get__(memory),
            addr=base.ptr.__get__(memory),
            bytes=base.size.__get__(memory),
            pool=pools.get(id(type(memory)), "custom"),
            members=[position],
        )
        for position, memory in enumerate(memories)
    ]
    found.sort(key=lambda block: (block.addr, -block.bytes, block.pool == "custom"))
    blocks: list[DeviceBlock] = []
    for block in found:
        if blocks and block.addr < blocks[-1].addr + blocks[-1].bytes:
            blocks[-1].members += block.members
            blocks[-1].bytes = max(blocks[-1].bytes, block.addr + block.bytes - blocks[-1].addr)
        elif block.addr and block.bytes:
            blocks.append(block)
    return blocks


class FreeChunk(NamedTuple):
    addr: int
    bytes: int
    # Part of a segment that also holds a live block, so the driver cannot have it back.
    split: bool


class DevicePool(NamedTuple):
    """One device's part of a `MemoryPool`."""

    device: int
    pool: Any

    @property
    def is_managed(self) -> bool:
        """Whether its memory may be on the host, and so need not take room on the device."""
        allocators = {id(memory_name(name)) for name in ("malloc_managed", "malloc_system")}
        return any(id(part) in allocators for part in gc.get_referents(self.pool) if part)

    def free_chunks(self) -> list[FreeChunk]:
        return [
            FreeChunk(chunk.ptr(), chunk.size, chunk.prev is not None or chunk.next is not None)
            for chunk in self._chunks()
        ]

    def _chunks(self) -> Iterator[Any]:
        # The only dict of CuPy 14 maps streams to arenas. CuPy 13 has another, of live chunks.
        for part in _parts(self.pool, dict):
            for stream, arena in list(part.items()):
                if hasattr(self.pool, "_debug_arena_get_index"):
                    yield from (chunk for _, chunk in self.pool._debug_arena_get_index(stream))
                elif is_a(arena, memory_name("_Arena")):
                    for bins in _parts(arena, list):
                        yield from [chunk for chunks in bins for chunk in chunks or ()]


def device_pools(scan: HeapScan) -> list[DevicePool]:
    """Every pool that holds memory, the default one or a user's own."""
    single = memory_name("SingleDeviceMemoryPool")
    return [
        # A pool's own `_device_id` is that of whichever device was current when it was made.
        DevicePool(device, pool)
        for owner in scan.of_type(memory_name("MemoryPool"))
        # CuPy 13 keeps them in a dict, and 14 in a tuple.
        for pools in _parts(owner, dict, list, tuple)
        for device, pool in (list(pools.items()) if is_a(pools, dict) else enumerate(pools))
        if is_a(pool, single) and pool.total_bytes()
    ]


def pinned_pools(scan: HeapScan) -> list[Any]:
    return scan.of_type(loaded("cupy.cuda.pinned_memory", "PinnedMemoryPool"))


def pinned_bytes(scan: HeapScan) -> tuple[int, int]:
    """The page-locked host bytes that CuPy has in use, and those that its pools have cached."""
    pinned = loaded("cupy.cuda.pinned_memory", "PinnedMemory")
    # A pooled block is an instance of a subclass that stands for one of these.
    owners = [memory for memory in scan.of_type(pinned) if type(memory) is pinned]
    total = sum(memory.size for memory in owners if attributes_of(memory).get("ptr"))
    cached = sum(
        memory.size
        for pool in pinned_pools(scan)
        for bins in _parts(pool, dict)
        for memories in list(bins.values())
        if type(memories) is list
        for memory in memories
    )
    return total - cached, cached


def plan_caches(scan: HeapScan) -> list[Any]:
    """The FFT plan caches of all threads and devices that have a plan."""
    caches = scan.of_type(loaded("cupy.fft._cache", "PlanCache"))
    return [cache for cache in caches if cache.get_curr_size()]


def _parts(owner: object, *classes: type) -> list[Any]:
    """The fields of these types that a Cython class keeps from Python."""
    return [part for part in gc.get_referents(owner) if is_a(part, *classes)]
