"""The state that the checks share: blocks, the order of streams, guards and reports."""

import threading
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import cupy

from cudaviz.capture import _native
from cudaviz.capture.core.source import SourceContext
from cudaviz.capture.driver.cuda import LEGACY_STREAM, checked, driver
from cudaviz.capture.driver.device_memory import is_pinned
from cudaviz.debugging.addresses import Mode
from cudaviz.debugging.checks import races
from cudaviz.debugging.checks.blocks import Block, Blocks, rounding_of
from cudaviz.debugging.checks.guards import Watch
from cudaviz.debugging.checks.host_races import Upload, Uploads
from cudaviz.debugging.checks.operations import Operation, resolved
from cudaviz.debugging.checks.probes import Job, ProbesOfContexts
from cudaviz.debugging.checks.races import Stream, StreamOrder
from cudaviz.debugging.checks.reports import Problem, Reports

_DOWNLOADS_KEPT = 256
UNGUARDED = (
    "Kernels wrote to arrays that have no guards, since they are older than the checks or come "
    "from outside CuPy's pools. Writes out of their bounds can be missed: allocate them again."
)


# A `Touch` with its block in place of the pointer, so that it holds nothing of the user's.
Use: TypeAlias = tuple[Block, races.Footprint, Mode, tuple[int, ...]]


class Checker:
    def __init__(self, context: SourceContext) -> None:
        self.reports = Reports(context.emit)
        self.probes, self.uploads = ProbesOfContexts("checks"), Uploads(self.reports)
        self._note = context.note
        # Reentrant, as a finaliser may use CUDA in the middle of anything.
        self.lock = threading.RLock()
        self._ordering = StreamOrder()
        self.blocks = Blocks()
        self._downloads: deque[tuple[races.Footprint, Stream | None, int]] = deque(
            maxlen=_DOWNLOADS_KEPT
        )
        self._orders: deque[tuple[str, int, int, str, int]] = deque()

    def stream(self, handle: int | None) -> Stream | None:
        """The stream with a handle, or the current one. None while it captures a graph."""
        handle = resolved(handle)
        stream_id, context = _native.stream_and_context(handle)
        return (
            None if stream_id == _native.UNKNOWN else self.known_stream(handle, stream_id, context)
        )

    def known_stream(self, handle: int, stream_id: int, context: int) -> Stream:
        with self.lock:
            if stream := self._ordering.known(stream_id):
                return stream
            if handle == LEGACY_STREAM:
                return self._ordering.add(stream_id, context, "legacy")
            apart = checked(driver.cuStreamGetFlags(handle)) & 1
            return self._ordering.add(stream_id, context, "non_blocking" if apart else "blocking")

    def allocated(self, pointer: Any, size: int, padded: bool) -> Block:
        stream_id, context = _native.stream_and_context(resolved(None))
        is_known = stream_id != _native.UNKNOWN
        with self.lock:
            block = self.blocks.add(pointer, size, padded, stream_id if is_known else None)
        # Loading the probes waits for the GPU, which would hide a race if it came any later.
        if is_known and not self.probes.are_loaded(context):
            self.job(None)
        return block

    def tick(self) -> int:
        """A moment after every call that has ordered work so far."""
        with self.lock:
            self.catch_up()
            if self.uploads.unawaited and _native.hears_driver_calls():
                self.uploads.look_at_sources(self.catch_up)
            return self._ordering.tick()

    def catch_up(self) -> None:
        """Take in the CUDA calls that have ordered work. This makes none itself."""
        with self.lock:
            # A queue, so that they stay in order if a finaliser comes back in here.
            self._orders += _native.take_orders()
            while self._orders:
                self._ordered(*self._orders.popleft())

    def _ordered(self, kind: str, stream_id: int, context: int, flavour: str, event: int) -> None:
        ordering = self._ordering
        if kind == "unheard":
            ordering.all_finished()
        elif kind == "device":
            ordering.context_finished(context)
        elif kind == "event":
            ordering.event_finished(event)
        elif stream_id != _native.UNKNOWN:
            stream = ordering.known(stream_id) or ordering.add(stream_id, context, flavour)
            if kind == "event_record":
                ordering.record(event, stream)
            elif kind == "stream_wait_event":
                ordering.wait(stream, event)
            else:
                ordering.stream_finished(stream)

    def queued(self, operation: Operation, tick: int, generation: int | None = None) -> None:
        """Look for races with an operation that began at `tick`."""
        upload = operation.upload
        if upload and not self._awaits_a_download(upload) and (job := self.job(operation.stream)):
            stream = self.stream(operation.stream) if _native.hears_driver_calls() else None
            self.uploads.queued(job, operation.name, upload, stream, tick)
        if operation.host_address and operation.touches:
            target = races.Footprint(operation.host_address, operation.touches[0].footprint.size())
            self._downloads.append((target, self.stream(operation.stream), tick))
            self.uploads.forget_sources_in(target)
        if not (_native.hears_driver_calls() and operation.touches):
            return
        if (stream := self.stream(operation.stream)) is None:
            return
        device, stack_id = cupy.cuda.runtime.getDevice(), _native.current_stack()
        with self.lock:
            # CuPy switches device for some calls on other devices' arrays, so those are left out.
            uses = [
                (block, footprint, mode, offsets)
                for pointer, footprint, mode, offsets in operation.touches
                if pointer.device_id == device and (block := self.blocks.find(pointer))
            ]
            self.used(operation.name, uses, stream, device, tick, generation, stack_id)
            # CUDA finishes a copy to pageable memory before it returns, whatever was asked.
            if operation.host_address and not is_pinned(operation.host_address):
                self._ordering.stream_finished(stream)

    def _awaits_a_download(self, upload: Upload) -> bool:
        """Then the GPU itself is about to change the source, as in a copy by way of the host."""
        source = races.Footprint(upload.source, upload.size)
        with self.lock:
            self.catch_up()
            return any(
                target.overlaps(source) and not (stream and tick <= stream.finished)
                for target, stream, tick in list(self._downloads)
            )

    def used(
        self,
        name: str,
        uses: Sequence[Use],
        stream: Stream,
        device: int,
        tick: int,
        generation: int | None,
        stack_id: int,
    ) -> None:
        with self.lock:
            self.catch_up()
            self._ordering.enqueue(stream)
            for block, footprint, mode, offsets in uses:
                access = races.Access(stream, tick, mode, footprint, name, stack_id, offsets)
                for earlier in block.history.add(access):
                    size = block.extent.size if block.extent else block.size
                    self.reports.add(
                        "stream_race",
                        races.describe(earlier, access, size),
                        kernel=name,
                        generation=generation,
                        stream=stream.id,
                        device=device,
                        bytes=size,
                        stack_id=stack_id,
                        related_stack_id=earlier.stack_id,
                        allocation_stack_id=block.stack_id,
                    )

    def job(self, handle: int | None) -> Job | None:
        """For probes on a stream, or the current one, unless that is capturing a graph."""
        return self.probes.begin(resolved(handle))

    def watch(self, kernel: str, handle: int | None) -> Watch | None:
        job = self.job(handle)
        return Watch(job, self.reports, kernel) if job else None

    def guard(self, watch: Watch, argument: Any, position: int, name: str | None) -> bool:
        """Guard an array or a MemoryPointer as far as is safe. False if it lacks guards."""
        is_array = isinstance(argument, cupy.ndarray)
        pointer = argument.data if is_array else argument
        if not pointer.ptr or pointer.device_id != watch.job.probes.device:
            return True
        with self.lock:
            block = self.blocks.find(pointer)
        # `rounding_of` counts the references to it.
        del pointer
        if not (block and block.extent):
            self._note(UNGUARDED)
        if block:
            extent = block.extent or (rounding_of(argument) if is_array else None)
            watch.add(extent, block.stack_id, position, name)
        return bool(block and block.extent)

    def report_overlaps(self, name: str, found: Iterable[tuple[int, Problem]]) -> None:
        for position, problem in found:
            where = dict(device=cupy.cuda.runtime.getDevice(), stack_id=_native.current_stack())
            self.reports.add("aliased_output", problem, kernel=name, argument=position, **where)
