"""Measuring one device: what CuPy, the driver and NVML each say of it."""

from collections import Counter
from dataclasses import dataclass

from cudaviz._util.heap_scan import HeapScan, loaded
from cudaviz.capture.driver import device_memory
from cudaviz.capture.driver.processes import NvmlView, nvml_view
from cudaviz.capture.sources.cupy.allocators import ROUNDING
from cudaviz.capture.sources.cupy.objects import (
    DeviceBlock,
    device_blocks,
    device_pools,
    memory_name,
)
from cudaviz.debugging.assertions.monitor import monitor
from cudaviz.trace.columns import is_label
from cudaviz.trace.pools import DRIVER
from cudaviz.trace.stacks import place
from cudaviz.trace.tables import Tables

_OFF_DEVICE = ("ManagedMemory", "SystemMemory")


@dataclass(frozen=True, kw_only=True)
class Account:
    device: int
    total: int
    free: int
    # The blocks of arrays, from any allocator, with their rounding.
    blocks: int = 0
    rounding: int = 0
    releasable: int = 0
    split: int = 0
    async_cached: int = 0
    own_buffers: int = 0
    # Everything that this process has from the driver, the figures above included.
    allocated: int = 0
    # The user's lines at which other libraries allocated, as far as they were recorded.
    library_lines: tuple[tuple[str, int], ...] = ()
    typical_context: int = 0
    nvml: NvmlView = NvmlView()  # noqa: RUF009  (a tuple)


def measure(device: int, scan: HeapScan, live: Tables) -> Account:
    """`live` has the running recording's blocks and segments in its baseline, if there is one."""
    pools = [pool for pool in device_pools(scan) if pool.device == device and not pool.is_managed]
    chunks = [chunk for pool in pools for chunk in pool.free_chunks()]
    cached = sum(pool.pool.free_bytes() for pool in pools)
    split = min(cached, sum(chunk.bytes for chunk in chunks if chunk.split))
    blocks = [block for block in _array_blocks(scan) if block.device == device]
    recorded = [row for row in live.arrow("baseline").to_pylist() if row["device"] == device]
    segments = [row for row in recorded if row["pool"] == DRIVER.name and row["addr"]]

    with device_memory.on_device(device):
        addresses = [block.addr for block in blocks] + [chunk.addr for chunk in chunks]
        addresses += [row["addr"] for row in segments]
        allocations = device_memory.driver_allocations(device, addresses)
        async_used, async_reserved = device_memory.async_pool_bytes(device)
        nvml = nvml_view(device)
        free, total = device_memory.free_and_total()
        typical_context = device_memory.typical_context_bytes(device)

    return Account(
        device=device,
        total=total,
        free=free,
        blocks=sum(pool.pool.used_bytes() for pool in pools)
        + sum(block.bytes for block in blocks if block.pool != "cupy"),
        rounding=_rounding(blocks, scan, live),
        releasable=cached - split,
        split=split,
        async_cached=async_reserved - async_used,
        own_buffers=monitor.device_bytes().get(device, 0),
        allocated=sum(allocations.values()) + async_reserved,
        library_lines=_largest_lines(segments, live),
        typical_context=typical_context,
        nvml=nvml,
    )


def _array_blocks(scan: HeapScan) -> list[DeviceBlock]:
    memories = (pointer.mem for pointer in scan.of_type(memory_name("MemoryPointer")))
    return device_blocks(
        memory
        for memory in memories
        if memory is not None
        and getattr(memory, "identity", type(memory).__name__) not in _OFF_DEVICE
    )


def _rounding(blocks: list[DeviceBlock], scan: HeapScan, live: Tables) -> int:
    array_type = loaded("cupy._core.core", "_ndarray_base")
    asked = {
        pointer.ptr: array_type.nbytes.__get__(array)
        for array in scan.of_type(array_type)
        if array_type.base.__get__(array) is None and (pointer := array_type.data.__get__(array))
    }
    baseline = live.stored("baseline")
    baseline = baseline.filter(is_label(baseline, "level", "block"))
    known = zip(baseline["addr"].to_pylist(), baseline["requested_bytes"].to_pylist(), strict=True)
    asked |= {addr: size for addr, size in known if size is not None}
    spare = (block.bytes - asked.get(block.addr, block.bytes) for block in blocks)
    return sum(size for size in spare if 0 < size < ROUNDING)


def _largest_lines(segments: list[dict[str, int]], live: Tables) -> tuple[tuple[str, int], ...]:
    sizes: Counter[tuple[object, object]] = Counter()
    for segment in segments:
        if segment["file"] is not None:
            sizes[segment["file"], segment["line"]] += segment["bytes"]
    return tuple((place(live, *line), size) for line, size in sizes.most_common(3))
