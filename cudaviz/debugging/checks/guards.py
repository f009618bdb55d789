"""The bytes on each side of an array: filled before a launch, and compared after it.

Both steps are small kernels on the launch's own stream, so the host does not wait and streams
overlap as they did. The verdict lands in host memory, where it is picked up later.
"""

import ctypes
import mmap
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

from cudaviz.capture import _native
from cudaviz.capture.driver.cuda import CudaError, checked, current_device, driver, own_calls
from cudaviz.capture.driver.device_memory import device_attribute
from cudaviz.debugging.checks.ptx import CompileError, compile_source
from cudaviz.debugging.checks.reports import Problem, Reports, name_argument

SOURCE = r"""
typedef unsigned long long u64;

// Differs with the address, so that copying one array's guard onto another's shows. Read as
// floats these bytes are small and not zero, so that adding and scaling both change them.
__device__ unsigned char pattern(u64 address) {
    return 0x88 + unsigned((address * 0x9E3779B97F4A7C15ull) >> 40) % 48;
}
__device__ bool changed(u64 address) { return *(unsigned char*)address != pattern(address); }
__device__ void reset(u64 address) { *(unsigned char*)address = pattern(address); }

extern "C" __global__ void cudaviz_fill_guards(u64 start, u64 size, u64 before, u64 after) {
    for (u64 i = threadIdx.x; i < before; i += blockDim.x) reset(start - 1 - i);
    for (u64 i = threadIdx.x; i < after; i += blockDim.x) reset(start + size + i);
}

extern "C" __global__ void cudaviz_read_guards(
    u64 start, u64 size, u64 before, u64 after, u64* verdict
) {
    __shared__ unsigned under, over;
    if (threadIdx.x == 0) under = over = 0;
    __syncthreads();
    for (unsigned i = threadIdx.x; i < before; i += blockDim.x)
        if (changed(start - 1 - i)) atomicMax(&under, i + 1);
    for (unsigned i = threadIdx.x; i < after; i += blockDim.x)
        if (changed(start + size + i)) atomicMax(&over, i + 1);
    __syncthreads();
    if (threadIdx.x == 0) *verdict = 1ull << 32 | under << 16 | over;
}
"""
# A multiple of 512, so that arrays keep the alignment that the pool gives them.
GUARD_BYTES = 4096
_THREADS = 1024
_SLOTS = 4096
# A write leaves its last few bytes unchanged now and then, by chance.
_NEARLY = 16


class Extent(NamedTuple):
    """An array's bytes, with the widths of the unused bytes on each side of them."""

    address: int
    size: int
    before: int
    after: int


class Damage(NamedTuple):
    """How far from each end of an array the farthest changed byte lies."""

    before: int
    after: int


class _Pending(NamedTuple):
    slots: list[int]
    event: Any
    report: Callable[[list[Damage]], None]


class Guards:
    """The guard kernels and their verdicts for the context that is current when it is made."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._pending: deque[_Pending] = deque()
        self._free_slots = list(range(_SLOTS))
        self._free_events: list[Any] = []
        # Our own pages, since the driver's would be unmapped along with a destroyed context.
        self._verdicts = (ctypes.c_uint64 * _SLOTS).from_buffer(mmap.mmap(-1, 8 * _SLOTS))
        self._address = ctypes.addressof(self._verdicts)
        with own_calls():
            self._module = checked(driver.cuModuleLoadData(_binary(_compute_capability())))
            self._fill, self._read = (
                checked(driver.cuModuleGetFunction(self._module, name))
                for name in (b"cudaviz_fill_guards", b"cudaviz_read_guards")
            )
            flags = driver.CU_MEMHOSTREGISTER_DEVICEMAP
            checked(driver.cuMemHostRegister(self._address, 8 * _SLOTS, flags))
            self._device_address = int(checked(driver.cuMemHostGetDevicePointer(self._address, 0)))

    def fill(self, extent: Extent, stream: int) -> None:
        with _native.quiet():
            _launch(self._fill, stream, tuple(extent))

    def read(
        self, extents: Sequence[Extent], stream: int, report: Callable[[list[Damage]], None]
    ) -> None:
        """Queue a look at the guards. If any changed, `report` is called with all of them."""
        self.collect()
        while not self._queue(extents, stream, report) and self._wait_for_oldest():
            pass

    def collect(self) -> None:
        """Report the verdicts that have arrived."""
        with self._lock:
            while self._pending and self._arrived(self._pending[0]):
                self._retire(self._pending.popleft())

    def flush(self) -> None:
        """Wait for the verdicts that are on their way."""
        self.collect()
        for _ in range(len(self._pending)):
            self._wait_for_oldest()

    def close(self) -> None:
        if (context := self._context()) is None:
            return
        with own_calls(context):
            for event in self._free_events:
                driver.cuEventDestroy(event)
            driver.cuMemHostUnregister(self._address)
            driver.cuModuleUnload(self._module)

    def _queue(
        self, extents: Sequence[Extent], stream: int, report: Callable[[list[Damage]], None]
    ) -> bool:
        with self._lock, _native.quiet():
            if len(self._free_slots) < len(extents):
                return False
            slots = [self._free_slots.pop() for _ in extents]
            for extent, slot in zip(extents, slots, strict=True):
                self._verdicts[slot] = 0
                _launch(self._read, stream, (*extent, self._device_address + 8 * slot))
            if not self._free_events:
                flags = driver.CUevent_flags.CU_EVENT_DISABLE_TIMING
                self._free_events.append(checked(driver.cuEventCreate(flags)))
            event = self._free_events.pop()
            checked(driver.cuEventRecord(event, stream))
            self._pending.append(_Pending(slots, event, report))
            return True

    def _wait_for_oldest(self) -> bool:
        with self._lock:
            if not self._pending:
                return False
            oldest = self._pending[0]
        # Outside the lock: the kernel may be waiting for another thread's launch.
        if not self._arrived(oldest) and self._context() is not None:
            with suppress(CudaError), own_calls():
                checked(driver.cuEventSynchronize(oldest.event))
        with self._lock:
            if self._pending and self._pending[0] is oldest:
                self._retire(self._pending.popleft())
        return True

    def _arrived(self, pending: _Pending) -> bool:
        return all(self._verdicts[slot] for slot in pending.slots)

    def _retire(self, pending: _Pending) -> None:
        # A verdict that died with its context is still 0, which reads as no damage.
        words = [self._verdicts[slot] & 0xFFFF_FFFF for slot in pending.slots]
        self._free_slots += pending.slots
        self._free_events.append(pending.event)
        if any(words):
            pending.report([Damage(*divmod(word, 2**16)) for word in words])

    def _context(self) -> Any:
        """Our context, or None once it is destroyed, when its handles must not be touched."""
        attribute = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_CONTEXT
        status, context = driver.cuPointerGetAttribute(attribute, self._device_address)
        return None if status else context


def _compute_capability() -> str:
    device = checked(driver.cuCtxGetDevice())
    parts = (device_attribute(device, f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
    return "".join(map(str, parts))


@cache
def _binary(arch: str) -> bytes:
    try:
        return compile_source(SOURCE, [f"-arch=sm_{arch}"], cubin=True)
    except CompileError:
        # The card is newer than NVRTC, so the driver has to finish the job.
        return compile_source(SOURCE, [])


def _launch(function: Any, stream: int, values: tuple[int, ...]) -> None:
    arguments = (values, (ctypes.c_uint64,) * len(values))
    checked(driver.cuLaunchKernel(function, 1, 1, 1, _THREADS, 1, 1, 0, stream, arguments, 0))


class _Guarded(NamedTuple):
    extent: Extent
    argument: int
    parameter: str | None
    allocation_stack_id: int | None


class Watch:
    """`add` each array before the launch, then `finish` after it."""

    def __init__(
        self, guards: Guards, reports: Reports, kernel: str, handle: int, stream_id: int
    ) -> None:
        self._guards = guards
        self._reports = reports
        self._kernel = kernel
        self._handle = handle
        self._guarded: list[_Guarded] = []
        self._columns: dict[str, Any] = dict(kernel=kernel, stream=stream_id)

    def add(
        self, extent: Extent | None, stack_id: int | None, argument: int, parameter: str | None
    ) -> None:
        if extent and all(extent != guarded.extent for guarded in self._guarded):
            self._guards.fill(extent, self._handle)
            self._guarded.append(_Guarded(extent, argument, parameter, stack_id))

    def finish(self, generation: int | None) -> None:
        if self._guarded:
            # The verdict may be picked up much later, and on another thread.
            self._columns.update(
                generation=generation,
                time_ns=time.time_ns(),
                thread=threading.get_native_id(),
                device=current_device(),
                stack_id=_native.current_stack(),
            )
            extents = [guarded.extent for guarded in self._guarded]
            self._guards.read(extents, self._handle, self._report)

    def _report(self, damages: list[Damage]) -> None:
        spilling = False
        for guarded, damage in sorted(zip(self._guarded, damages, strict=True)):
            extent = guarded.extent
            # An overrun that outruns its guard enters the next array's from the far side.
            if damage.before and not (spilling and damage.before > extent.before - _NEARLY):
                self._add(guarded, "before the start", damage.before, extent.before)
            if damage.after:
                self._add(guarded, "past the end", damage.after, extent.after)
            spilling = spilling or damage.after > max(0, extent.after - _NEARLY)

    def _add(self, guarded: _Guarded, side: str, reach: int, width: int) -> None:
        argument = name_argument(guarded.argument, guarded.parameter)
        message = (
            f"`{self._kernel}` wrote at least {reach:,} bytes {side} of a "
            f"{guarded.extent.size:,}-byte array, its {argument}."
        )
        if reach > width - _NEARLY:
            message += " That is the whole guard, so other arrays may be damaged too."
        overrun = side == "past the end"
        fix = (
            "Return early from threads whose index is beyond the array, "
            "and check the length and the grid that the launch is given."
            if overrun
            else "Look for an index that goes below 0, as `i - 1` does in the first thread."
        )
        self._reports.add(
            "out_of_bounds",
            Problem("overrun" if overrun else "underrun", "error", message, fix),
            bytes=reach,
            argument=guarded.argument,
            parameter=guarded.parameter,
            allocation_stack_id=guarded.allocation_stack_id,
            **self._columns,
        )
