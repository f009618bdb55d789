"""CuPy's arrays, the memory behind them, and its pools."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from cudaviz._util.heap_scan import HeapScan, is_a, loaded
from cudaviz.capture.driver import device_memory
from cudaviz.capture.sources.cupy import objects
from cudaviz.capture.sources.cupy.allocators import ROUNDING
from cudaviz.capture.sources.cupy.objects import POOL_OF_TYPE, memory_name
from cudaviz.inspection.library import (
    CUSTOM,
    Claim,
    Contents,
    Library,
    Memory,
    PoolFigures,
    References,
    Standing,
)

_OFF_DEVICE = ("ManagedMemory", "SystemMemory")


class CuPy(Library):
    name, title = "cupy", "CuPy"
    empty_cache = "cupy.get_default_memory_pool().free_all_blocks()"
    empty_pinned_cache = "cupy.get_default_pinned_memory_pool().free_all_blocks()"

    def references(self, scan: HeapScan) -> References:
        return References(
            # A pool's chunks lead to its segments, and a plan cache's nodes to finalizers.
            muted=scan.of_type(memory_name("_Chunk"), loaded("cupy.fft._cache", "_Node")),
            leaves=list(filter(None, [memory_name("BaseMemory")])),
        )

    def memory(self, scan: HeapScan, devices: Sequence[int]) -> Memory:
        found = Memory(list(_claims(scan)))
        for pool in objects.device_pools(scan):
            chunks, cached = pool.free_chunks(), pool.pool.free_bytes()
            found.cached += [(chunk.addr, chunk.bytes) for chunk in chunks]
            found.pools.append(
                PoolFigures(
                    "cupy",
                    pool.device,
                    used=pool.pool.used_bytes(),
                    reserved=pool.pool.total_bytes(),
                    releasable=max(0, cached - sum(each.bytes for each in chunks if each.split)),
                    is_on_device=not pool.is_managed,
                )
            )
        return found

    def pinned_bytes(self, scan: HeapScan) -> tuple[int, int]:
        return objects.pinned_bytes(scan)

    def give_back(self, devices: Iterable[int]) -> None:
        scan = HeapScan()
        pools, pinned_pools = objects.device_pools(scan), objects.pinned_pools(scan)
        # The scan holds the pools' segments, which go back only with their last reference.
        del scan
        for device, pool in pools:
            with device_memory.on_device(device):
                pool.free_all_blocks()
        for pool in pinned_pools:
            pool.free_all_blocks()


def _claims(scan: HeapScan) -> Iterator[Claim]:
    base, pointer = memory_name("BaseMemory"), memory_name("MemoryPointer")
    array = loaded("cupy._core.core", "_ndarray_base")
    pools = {id(memory_name(name)): pool for name, pool in POOL_OF_TYPE.items()}

    def claim(memory: Any, node: int, contents: Contents | None = None) -> Claim:
        pool, size = pools.get(id(type(memory)), CUSTOM), base.size.__get__(memory)
        is_rounded = contents and not contents.is_view and 0 < size - contents.bytes < ROUNDING
        return Claim(
            Standing.BORROWS if pool == CUSTOM else Standing.OWNS,
            *(pool, base.device_id.__get__(memory), base.ptr.__get__(memory), size),
            requested=contents.bytes if contents and is_rounded else None,
            node=node,
            contents=contents,
            is_on_device=_identity(memory) not in _OFF_DEVICE,
        )

    for node, value in scan.items_of(array):
        if (data := array.data.__get__(value)) is not None and data.mem is not None:
            is_view = array.base.__get__(value) is not None
            contents = Contents(*objects.array_type(value), array.nbytes.__get__(value), is_view)
            yield claim(data.mem, node, contents)
    for node, value in scan.items_of(pointer):
        if (memory := pointer.mem.__get__(value)) is not None:
            yield claim(memory, node)
    # A segment's memory is no block, and its pool speaks for it.
    segments = {id(chunk.mem) for chunk in scan.of_type(memory_name("_Chunk"))}
    for node, value in scan.items_of(base):
        if id(value) not in segments:
            yield claim(value, node)


def _identity(memory: Any) -> str:
    is_pooled = is_a(memory, memory_name("PooledMemory"))
    return str(memory.identity if is_pooled else type(memory).__name__)


LIBRARY = CuPy()
