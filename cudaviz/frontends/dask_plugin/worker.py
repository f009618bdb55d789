"""The part that runs on each worker."""

import asyncio
import contextlib
import threading
import time
import uuid
from collections import UserDict, deque
from typing import Any, ClassVar

import msgspec
from distributed import Worker, WorkerPlugin

from cudaviz._recording import record
from cudaviz.capture.core.ranges import Range
from cudaviz.errors import DeviceAssertionError
from cudaviz.formats import container
from cudaviz.frontends.dask_plugin.scheduler_clock import offset_to_scheduler
from cudaviz.live import clocks
from cudaviz.trace.tables import Tables

_SEND_EVERY_SECONDS = 0.1
# A queue that stays full for this long has lost its client, and the recording ends.
_PATIENCE_SECONDS = 60


class Message(msgspec.Struct, frozen=True):
    """To the client. `sender` is unique to a process, whose `clock` leads to the scheduler's."""

    sender: str
    name: str
    address: str
    clock: clocks.Offset
    # Each is the content of a .cudaviz file.
    batches: list[bytes] = []
    last: bool = False
    # Why the worker could not record.
    failure: str | None = None
    # The text of a failed assertion that no task raised.
    unseen_assertion: str | None = None


class RecorderPlugin(WorkerPlugin):
    """`name` is also that of the queue. `settings` are keywords of `cudaviz.record`."""

    # Workers that are threads of one process share a recording, or every event would come twice.
    _reporters: ClassVar[dict[str, "_Reporter"]] = {}

    def __init__(self, name: str, settings: dict[str, Any]) -> None:
        self.name = name
        self._settings = settings

    async def setup(self, worker: Worker) -> None:
        if self.name not in self._reporters:
            self._reporters[self.name] = _Reporter(self.name, self._settings)
        await self._reporters[self.name].join(worker)

    async def teardown(self, worker: Worker) -> None:
        reporter = self._reporters[self.name]
        if reporter.workers == [worker]:
            del self._reporters[self.name]
        await reporter.leave(worker)


class _Reporter:
    """One process's recording, sent to the client as it grows."""

    def __init__(self, queue: str, settings: dict[str, Any]) -> None:
        self.workers: list[Worker] = []
        self._queue, self._settings = queue, settings
        self._sender = uuid.uuid4().hex
        self._batches: deque[bytes] = deque()
        self._leaving = asyncio.Event()
        self._reporting: asyncio.Task[None] | None = None

    async def join(self, worker: Worker) -> None:
        self.workers.append(worker)
        watch_tasks(worker)
        if len(self.workers) > 1:
            return
        self._name = f"worker {worker.name}"
        self._clock = await offset_to_scheduler(worker.scheduler)
        try:
            self._recording = record(**self._settings)
        except Exception as error:
            await self._send(last=True, failure=str(error))
            raise
        self._recording.feed.subscribe(self._keep)
        self._reporting = asyncio.create_task(self._report())

    async def leave(self, worker: Worker) -> None:
        stop_watching_tasks(worker)
        if self.workers == [worker] and self._reporting is not None:
            self._leaving.set()
            await self._reporting
        self.workers.remove(worker)

    def _keep(self, batch: Tables) -> None:
        if batch.filled or batch.info.end_ns is not None:
            self._batches.append(b"".join(container.sealed_chunks(batch)))

    async def _report(self) -> None:
        # The scheduler or the queue is gone, or nobody reads it.
        with contextlib.suppress(OSError):
            try:
                await self._send_until_leaving()
            finally:
                unseen = await asyncio.to_thread(self._stop_recording)
            later = await offset_to_scheduler(self.workers[0].scheduler)
            self._clock = clocks.widened(self._clock, later)
            await self._send(last=True, unseen_assertion=unseen)

    async def _send_until_leaving(self) -> None:
        await self._send()
        while not self._leaving.is_set():
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._leaving.wait(), _SEND_EVERY_SECONDS)
            if self._batches:
                await self._send()

    def _stop_recording(self) -> str | None:
        try:
            self._recording.stop()
        except DeviceAssertionError as unseen:
            return str(unseen)
        return None

    async def _send(self, **news: Any) -> None:
        worker = self.workers[0]
        batches = [self._batches.popleft() for _ in range(len(self._batches))]
        about = (self._sender, self._name, worker.address, self._clock)
        content = msgspec.msgpack.encode(Message(*about, batches, **news))
        put = worker.scheduler.queue_put
        try:
            await put(name=self._queue, data=content, timeout=_PATIENCE_SECONDS)
        except KeyError as error:
            raise ConnectionError("The client has closed its queue.") from error


class _TaskRange(Range):
    @staticmethod
    def now_ns() -> int:
        """By the clock that is compared with the scheduler's."""
        return time.time_ns()


class _WatchedThreads(UserDict[int, Any]):
    """Stands in for `Worker.active_threads`, where each thread lists its task while it runs it.

    A plugin's `transition` comes on the event loop, too early and too late to tell which of several
    tasks made a launch. Writes go through to Dask's own dict, which running tasks still hold.
    """

    def __init__(self, listed: dict[int, Any]) -> None:
        self.data = listed
        self.watchers = 0
        self._ranges: dict[int, Range] = {}

    def __setitem__(self, thread: int, key: Any) -> None:
        self.data[thread] = key
        if thread == threading.get_ident():
            self._ranges[thread] = task = _TaskRange(str(key), kind="task")
            task.open()

    def __delitem__(self, thread: int) -> None:
        del self.data[thread]
        if (task := self._ranges.pop(thread, None)) is not None:
            task.close()

    def copy(self) -> Any:
        return self.data.copy()


def watch_tasks(worker: Worker) -> None:
    threads: Any = worker.active_threads
    if not isinstance(threads, _WatchedThreads):
        threads = _WatchedThreads(threads)
    threads.watchers += 1
    worker.active_threads = threads


def stop_watching_tasks(worker: Worker) -> None:
    threads: Any = worker.active_threads
    threads.watchers -= 1
    if not threads.watchers:
        worker.active_threads = threads.data
