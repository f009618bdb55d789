"""What the driver and NVML say of device memory. Nothing here creates a context."""

import os
import re
import uuid
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import pynvml

from cudaviz.capture import _native
from cudaviz.capture.driver import cuda
from cudaviz.capture.driver.cuda import ask, device_attribute, visiting

# The driver maps device memory in pages of this size, and aligns small allocations inside them.
_PAGE = 2 * 2**20
_ALIGNMENT = 512
# About a second of probing, which covers two TiB of addresses.
_MOST_PROBES = 2**20
# Device memory shows in the process's map as addresses that the host may not touch.
_RESERVED_ADDRESSES = re.compile(rb"^([0-9a-f]+)-([0-9a-f]+) ---", re.MULTILINE)
# What a context needs beside its threads' stacks: the driver's tables, and CuPy's first kernels.
_CONTEXT_BASE = 256 * 2**20
# Loaded kernels make a context grow. More than this above the estimate is something else.
CONTEXT_SLACK = 768 * 2**20
# NVML's figures for the processes fall a few MiB short of the driver's for the device.
_NVML_SHORTFALL = 128 * 2**20


def devices_in_use() -> list[int]:
    """The devices on which this process already has a context."""
    try:
        # Until something has initialised CUDA this fails, as it does without a driver.
        devices = range(ask(cuda.driver.cuDeviceGetCount))
    except (cuda.CudaError, RuntimeError):
        return []
    current = cuda.current_device()
    return [device for device in devices if device == current or _has_primary_context(device)]


@contextmanager
def on_device(device: int) -> Iterator[None]:
    """Make current a context that a device in use already has."""
    if device == cuda.current_device():
        yield
        return
    context = ask(cuda.driver.cuDevicePrimaryCtxRetain, device)
    try:
        with visiting(context):
            yield
    finally:
        ask(cuda.driver.cuDevicePrimaryCtxRelease, device)


def free_and_total() -> tuple[int, int]:
    """`cudaMemGetInfo` for the current device."""
    free, total = ask(cuda.driver.cuMemGetInfo)
    return int(free), int(total)


def async_pool_bytes(device: int) -> tuple[int, int]:
    """The used and reserved bytes of the stream-ordered pool that `MemoryAsyncPool` draws on."""
    pool = async_pool(device)
    return (0, 0) if pool is None else _pool_bytes(pool)


def own_async_pool_bytes(pool: int, device: int) -> int:
    """What a library's stream-ordered pool has reserved. 0 if it is the device's own pool."""
    return 0 if pool == int(async_pool(device)) else _pool_bytes(cuda.driver.CUmemoryPool(pool))[1]


def _pool_bytes(pool: Any) -> tuple[int, int]:
    names = cuda.driver.CUmemPool_attribute
    used, reserved = (
        int(ask(cuda.driver.cuMemPoolGetAttribute, pool, name))
        for name in (
            names.CU_MEMPOOL_ATTR_USED_MEM_CURRENT,
            names.CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT,
        )
    )
    return used, reserved


def async_pool(device: int) -> Any:
    supported = device_attribute(device, "MEMORY_POOLS_SUPPORTED")
    return ask(cuda.driver.cuDeviceGetMemPool, device) if supported else None


def typical_context_bytes(device: int) -> int:
    """An estimate. Most of a context is a stack for every thread that the device can run."""
    stack = ask(cuda.driver.cuCtxGetLimit, cuda.driver.CUlimit.CU_LIMIT_STACK_SIZE)
    threads = device_attribute(device, "MAX_THREADS_PER_MULTIPROCESSOR")
    return _CONTEXT_BASE + int(stack) * threads * device_attribute(device, "MULTIPROCESSOR_COUNT")


def driver_allocations(device: int, known_addresses: Iterable[int] = ()) -> dict[int, int]:
    """The size of each plain allocation on the current device, by address, whoever made it.

    The driver lists none, but names the one around any address. So this asks about each page of
    the process's reserved addresses. A small allocation is missed if a gap precedes it in its
    page, unless it is among `known_addresses`. Managed and stream-ordered memory are left out.
    """
    found: dict[int, int] = {}
    with _native.quiet():
        probes = 0
        for low, high in _reserved_spans():
            address = low
            while address < high and probes < _MOST_PROBES:
                probes += 1
                end = _note_allocation(address, found)
                address = _round_up(end, _ALIGNMENT) if end else _round_up(address + 1, _PAGE)
        starts, reach = sorted(found), 0
        for address in sorted(known_addresses):
            before = bisect_right(starts, address) - 1
            if address >= max(reach, starts[before] + found[starts[before]] if before >= 0 else 0):
                reach = _note_allocation(address, found)
        return {start: size for start, size in found.items() if _is_plain(start, device)}


def allocations_around(places: Iterable[tuple[int, int]]) -> dict[tuple[int, int], int]:
    """The size of the allocation around each device and address, by device and start."""
    found, end = {}, 0
    for device, address in sorted(places, key=lambda place: place[1]):
        if address >= end:
            with suppress(cuda.CudaError):
                start, size = (_of_address(address, f"RANGE_{n}") for n in ("START_ADDR", "SIZE"))
                found[device, start], end = size, start + size
    return found


def device_of(address: int) -> int:
    return _of_address(address, "DEVICE_ORDINAL")


def _of_address(address: int, attribute: str) -> int:
    code = getattr(cuda.driver.CUpointer_attribute, f"CU_POINTER_ATTRIBUTE_{attribute}")
    return int(cuda.checked(cuda.driver.cuPointerGetAttribute(code, address)))


def _reserved_spans() -> list[tuple[int, int]]:
    """Smallest first, so that a runtime's vast reservation cannot use up the probes."""
    try:
        text = Path("/proc/self/maps").read_bytes()
    except OSError:
        return []
    spans = [(int(low, 16), int(high, 16)) for low, high in _RESERVED_ADDRESSES.findall(text)]
    return sorted(spans, key=lambda span: span[1] - span[0])


def _note_allocation(address: int, found: dict[int, int]) -> int:
    """Returns where the allocation around `address` ends, or 0 if there is none."""
    error, start, size = cuda.driver.cuMemGetAddressRange(address)
    if error:
        return 0
    found[int(start)] = size
    return max(int(start) + int(size), address + 1)


class Place(NamedTuple):
    """What the driver knows of an address. After a fatal fault that may be nothing."""

    device: int | None
    # False for managed and for pinned host memory.
    is_on_device: bool
    async_pool: int | None


def place_of(address: int) -> Place:
    def attribute(name: str) -> int | None:
        with suppress(cuda.CudaError):
            return _of_address(address, name)
        return None

    is_on_device = attribute("MEMORY_TYPE") == cuda.driver.CUmemorytype.CU_MEMORYTYPE_DEVICE
    return Place(
        attribute("DEVICE_ORDINAL"),
        is_on_device and not attribute("IS_MANAGED"),
        attribute("MEMPOOL_HANDLE") or None,
    )


def is_pinned(address: int) -> bool:
    attribute = cuda.driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE
    status, kind = cuda.driver.cuPointerGetAttribute(attribute, address)
    return not status and kind == cuda.driver.CUmemorytype.CU_MEMORYTYPE_HOST


def _is_plain(address: int, device: int) -> bool:
    return place_of(address) == Place(device, is_on_device=True, async_pool=None)


def _round_up(address: int, unit: int) -> int:
    return -(-address // unit) * unit


def _has_primary_context(device: int) -> bool:
    with _native.quiet():
        error, _, active = cuda.driver.cuDevicePrimaryCtxGetState(device)
    # An error here is that of a context which a fatal fault has broken.
    return bool(error or active)


class NvmlView(NamedTuple):
    """What nvidia-smi shows of a device."""

    used: int | None = None
    # Memory that the driver sets aside. `cudaMemGetInfo` leaves it out of its total.
    reserved: int | None = None
    # Process ids and their bytes. In a container the ids may be the host's, or the list empty.
    processes: Sequence[tuple[int, int]] = ()


class Shares(NamedTuple):
    own: int
    others: int
    own_is_measured: bool
    others_are_measured: bool


def nvml_view(device: int) -> NvmlView:
    """Empty where NVML is missing or refuses."""
    view = NvmlView()
    # In CUDA 12 the plain call names the whole card of a MIG instance. 13 has only the newer one.
    get_uuid = getattr(cuda.driver, "cuDeviceGetUuid_v2", cuda.driver.cuDeviceGetUuid)
    name = uuid.UUID(bytes=bytes(ask(get_uuid, device).bytes))
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        try:
            try:
                handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{name}")
            except pynvml.NVMLError:
                handle = pynvml.nvmlDeviceGetHandleByUUID(f"MIG-{name}")
            with suppress(pynvml.NVMLError):
                memory = pynvml.nvmlDeviceGetMemoryInfo(handle, version=pynvml.nvmlMemory_v2)
                view = NvmlView(memory.used, memory.reserved)
            listed = pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
            sizes = [(each.pid, each.usedGpuMemory) for each in listed if each.usedGpuMemory]
            view = view._replace(processes=sizes)
        finally:
            pynvml.nvmlShutdown()
    return view


def shares(used: int, allocated: int, context: int, processes: Sequence[tuple[int, int]]) -> Shares:
    """Divide `used` bytes, given what this process allocated and an estimate of its context."""
    own = _own_bytes(allocated, context, processes)
    if own is None:
        is_alone = not processes and used <= allocated + context + CONTEXT_SLACK
        own = used if is_alone else min(used, allocated + context)
        return Shares(own, used - own, False, False)
    listed = sum(size for _, size in processes) - own
    own = min(own, used)
    if used - own - listed > _NVML_SHORTFALL:
        # NVML lists no graphics processes here, and often none of other containers.
        return Shares(own, used - own, True, False)
    return Shares(own, min(listed, used - own), True, True)


def _own_bytes(allocated: int, context: int, processes: Sequence[tuple[int, int]]) -> int | None:
    """NVML's figure for this process, found by id or else by size."""
    possible = [(pid, size) for pid, size in processes if size >= allocated]
    sizes = [size for pid, size in possible if pid == os.getpid()]
    if not sizes:
        sizes = [size for _, size in possible if size <= allocated + context + CONTEXT_SLACK]
    return min(sizes, key=lambda size: abs(size - allocated - context), default=None)
