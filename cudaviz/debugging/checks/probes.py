"""Small kernels that look at arrays on the user's own stream.

The host does not wait for them, and streams overlap as they did. Each verdict lands in host
memory, where it is picked up later.
"""

import ctypes
import mmap
import struct
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from cudaviz.capture import _native
from cudaviz.capture.driver import cuda
from cudaviz.capture.driver.cuda import CudaError, checked, driver, own_calls
from cudaviz.debugging.nvrtc import CompileError, compile_source

MOST_INPUTS = 5
_SLOTS, _SLOT_BYTES, _VALUE_BYTES = 4096, 256, 16
_NEWS = 2
# The recorder's own thread picks up the verdicts of fewer.
_JOBS_A_COLLECTION = 64
_ANSWER, _FIGURES = struct.Struct("QQ"), struct.Struct("5Q")
_NO_ANSWER = bytes(_ANSWER.size)
# By their source in the folder cuda.
_KERNELS = dict(
    checks=("fill_guards", "read_guards", "scan_indices", "fingerprint"),
    nans=("scan_floats2", "scan_floats4", "scan_floats8"),
)
_THREADS, _BYTES_A_BLOCK, _BLOCKS_A_MULTIPROCESSOR = 256, 16 << 10, 8


class Verdict(NamedTuple):
    """Of two kinds of thing: how many were found, and the index of the first."""

    counts: tuple[int, ...] = (0, 0)
    firsts: tuple[int, ...] = (0, 0)
    values: bytes = b""

    def value(self, kind: int, view: int) -> bytes:
        """At that first index, the element of the array that was scanned (0) or of an input."""
        return self.values[(kind * (1 + MOST_INPUTS) + view) * _VALUE_BYTES :][:_VALUE_BYTES]


class Job:
    """The probes around one operation. It must be finished, also if that operation fails."""

    __slots__ = ("context", "event", "probes", "report", "slots", "stream", "stream_id")

    def __init__(self, probes: "Probes", stream: int, stream_id: int, context: int) -> None:
        self.probes, self.stream, self.stream_id, self.context = probes, stream, stream_id, context
        self.slots: list[int] = []
        self.event = 0
        self.report: Callable[[list[Verdict]], None] | None = None

    def run(self, kernel: str, argument: bytes, threads: int = _THREADS) -> None:
        """One block that gives no verdict."""
        function = self.probes.kernels[kernel]
        if status := _native.launch_probe(function, 1, threads, self.stream, _NO_ANSWER + argument):
            raise CudaError(status)

    def ask(self, kernel: str, argument: bytes, size: int = 0, threads: int = _THREADS) -> None:
        """With enough blocks for `size` bytes."""
        probes = self.probes
        blocks = min(size // _BYTES_A_BLOCK + 1, probes.most_blocks)
        slot, answer = probes.take_slot()
        function = probes.kernels[kernel]
        if status := _native.launch_probe(
            function, blocks, threads, self.stream, answer + argument
        ):
            probes.free_slots.append(slot)
            raise CudaError(status)
        self.slots.append(slot)

    def finish(self, report: Callable[[list[Verdict]], None] | None) -> None:
        """If any probe finds something, `report` is called with the verdicts of them all."""
        if self.slots:
            self.report = report
            self.probes.expect(self)


class Probes:
    """The kernels and their verdicts for the context that is current when it is made."""

    def __init__(self, source: str) -> None:
        self._lock = threading.RLock()
        self._pending: deque[Job] = deque()
        self.free_slots = list(range(_SLOTS))
        self._free_events: list[int] = []
        self._scratch: dict[int, int] = {}
        # Our own pages, since the driver's would be unmapped along with a destroyed context.
        self._verdicts = mmap.mmap(-1, _SLOTS * _SLOT_BYTES)
        self._states = memoryview(self._verdicts).cast("Q")[:: _SLOT_BYTES // 8]
        self._address = ctypes.addressof(ctypes.c_char.from_buffer(self._verdicts))
        with own_calls():
            self.device = int(checked(driver.cuCtxGetDevice()))
            binary = _binary(source, cuda.compute_capability(self.device))
            self._module = checked(driver.cuModuleLoadData(binary))
            self.kernels = {
                name: int(
                    checked(driver.cuModuleGetFunction(self._module, f"cudaviz_{name}".encode()))
                )
                for name in _KERNELS[source]
            }
            flags = driver.CU_MEMHOSTREGISTER_DEVICEMAP
            checked(driver.cuMemHostRegister(self._address, len(self._verdicts), flags))
            self._device_address = int(checked(driver.cuMemHostGetDevicePointer(self._address, 0)))
        multiprocessors = cuda.device_attribute(self.device, "MULTIPROCESSOR_COUNT")
        self.most_blocks = _BLOCKS_A_MULTIPROCESSOR * multiprocessors

    def take_slot(self) -> tuple[int, bytes]:
        """With the start of a probe's argument, which says where its verdict goes."""
        while True:
            with self._lock:
                if self.free_slots:
                    slot = self.free_slots.pop()
                    self._states[slot] = 0
                    return slot, _ANSWER.pack(self._device_address + _SLOT_BYTES * slot, slot)
            if not self._wait_for_oldest():
                raise CudaError(int(driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY))

    def expect(self, job: Job) -> None:
        with self._lock:
            if len(self._pending) >= _JOBS_A_COLLECTION:
                self.collect()
            if not self._free_events:
                flags = driver.CUevent_flags.CU_EVENT_DISABLE_TIMING
                self._free_events.append(int(cuda.ask(driver.cuEventCreate, flags)))
            # Without its event a job could not be waited for. Its slots then stay taken.
            if status := _native.record_probe_event(self._free_events[-1], job.stream):
                raise CudaError(status)
            job.event = self._free_events.pop()
            self._pending.append(job)

    def scratch(self, stream_id: int, size: int, most_streams: int) -> int | None:
        """The address of `size` bytes that only one stream uses."""
        with self._lock:
            if stream_id not in self._scratch and len(self._scratch) < most_streams:
                with own_calls():
                    status, address = driver.cuMemAlloc(size)
                self._scratch[stream_id] = 0 if status else int(address)
            return self._scratch.get(stream_id) or None

    def has_arrived(self, job: Job) -> bool:
        return all(map(self._states.__getitem__, job.slots))

    def collect(self) -> None:
        """Report the verdicts that have arrived."""
        with self._lock:
            while self._pending and self.has_arrived(self._pending[0]):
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
            for address in filter(None, self._scratch.values()):
                driver.cuMemFree(address)
            driver.cuMemHostUnregister(self._address)
            driver.cuModuleUnload(self._module)

    def _wait_for_oldest(self) -> bool:
        with self._lock:
            if not self._pending:
                return False
            oldest = self._pending[0]
        # Outside the lock: the kernel may be waiting for another thread's launch.
        if not self.has_arrived(oldest) and self._context() is not None:
            with suppress(CudaError), own_calls():
                checked(driver.cuEventSynchronize(oldest.event))
        with self._lock:
            if self._pending and self._pending[0] is oldest:
                self._retire(self._pending.popleft())
        return True

    def _retire(self, job: Job) -> None:
        # A verdict that died with its context is still 0. Then no other can be trusted either.
        states = [self._states[slot] for slot in job.slots]
        has_news = _NEWS in states and all(states)
        verdicts = list(map(self._verdict, job.slots)) if has_news else []
        self.free_slots += job.slots
        self._free_events.append(job.event)
        report, job.report, job.slots = job.report, None, []
        if verdicts and report:
            report(verdicts)

    def _verdict(self, slot: int) -> Verdict:
        data = self._verdicts[slot * _SLOT_BYTES : (slot + 1) * _SLOT_BYTES]
        state, *figures = _FIGURES.unpack_from(data)
        if state != _NEWS:
            return Verdict()
        return Verdict(tuple(figures[:2]), tuple(figures[2:]), data[_FIGURES.size :])

    def _context(self) -> Any:
        """Our context, or None once it is destroyed, when its handles must not be touched."""
        attribute = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_CONTEXT
        status, context = driver.cuPointerGetAttribute(attribute, self._device_address)
        return None if status else context


class ProbesOfContexts:
    def __init__(self, source: str) -> None:
        self._source, self._lock = source, threading.RLock()
        self._probes: dict[int, Probes] = {}

    def begin(self, stream: int) -> Job | None:
        """By a stream's handle. None while it captures a graph, or if the thread has no context."""
        stream_id, context = _native.stream_and_context(stream)
        if stream_id == _native.UNKNOWN:
            return None
        if context not in self._probes:
            with self._lock:
                self._probes[context] = self._probes.get(context) or Probes(self._source)
        return Job(self._probes[context], stream, stream_id, context)

    def are_loaded(self, context: int) -> bool:
        return context in self._probes

    def collect(self) -> None:
        for probes in list(self._probes.values()):
            probes.collect()

    def flush(self) -> None:
        for probes in list(self._probes.values()):
            probes.flush()

    def close(self) -> None:
        while self._probes:
            self._probes.popitem()[1].close()


def origin(job: Job) -> dict[str, Any]:
    """Columns of `checks`, as the verdict may be picked up much later and on another thread."""
    return {
        "stream": job.stream_id,
        "device": job.probes.device,
        "time_ns": _native.now_ns(),
        "thread": _native.thread_id(),
        "stack_id": _native.current_stack(),
    }


@cache
def _binary(name: str, arch: str) -> bytes:
    folder = Path(__file__).with_name("cuda")
    source = (folder / "common.cuh").read_text() + (folder / f"{name}.cu").read_text()
    try:
        return compile_source(source, [f"-arch=sm_{arch}"], cubin=True)
    except CompileError:
        # The card is newer than NVRTC, so the driver has to finish the job.
        return compile_source(source, [])
