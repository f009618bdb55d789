"""The part that runs where the user's `Client` does."""

import contextlib
import io
import threading
import time
import uuid
from collections.abc import Iterator
from types import TracebackType
from typing import TYPE_CHECKING, Any, Literal, Self

import msgspec
from distributed import Client, Queue

from cudaviz._trace import Trace
from cudaviz._util import internal_errors
from cudaviz._util.units import parse_bytes
from cudaviz.capture import _native
from cudaviz.capture.core import errands
from cudaviz.errors import ArgumentError, CudavizError, DeviceAssertionError, RecordingError
from cudaviz.formats import container
from cudaviz.frontends.dask_plugin.scheduler_clock import offset_to_scheduler
from cudaviz.frontends.dask_plugin.task_sources import TaskSources
from cudaviz.frontends.dask_plugin.worker import Message, RecorderPlugin
from cudaviz.live import clocks
from cudaviz.live.feed import Feed
from cudaviz.live.joint_feed import JointFeed
from cudaviz.live.store import DEFAULT_MAX_BYTES, SENDERS_MAX_BYTES

if TYPE_CHECKING:
    from cudaviz.views.live.widget import TraceView

_READ_EVERY_SECONDS = 0.1
_READS_BETWEEN_ROLL_CALLS = 10
_QUEUED_MESSAGES = 1000
# How long `stop` waits for a worker that is still listed and has not sent its last batch.
_PATIENCE_SECONDS = 30
_DIED = (
    "This worker died. What it had sent is kept, its last moments are missing, and the memory "
    "that it held counts to the end."
)
_CUT_OFF = "The connection was lost before this worker had sent everything."


def record(
    client: Client,
    *,
    assertions: Literal["recover", "trap", "off"] = "recover",
    checks: bool = False,
    host: bool | None = None,
    max_bytes: int | str = DEFAULT_MAX_BYTES,
    nans: bool = False,
    kernel_lines: bool = False,
) -> "ClusterRecording":
    """Start recording on every worker, and on those that join later.

    The keywords are those of `cudaviz.record`. `max_bytes` bounds what the client keeps in all.
    """
    if not isinstance(client, Client):
        kind = type(client).__name__
        raise ArgumentError(f"cudaviz.dask.record takes a distributed.Client, not a {kind}.")
    if client.status != "running" or client.asynchronous:
        raise ArgumentError("This Client is closed or asynchronous. Give a running, blocking one.")
    bound = parse_bytes(max_bytes)
    settings = dict(
        assertions=assertions, checks=checks, host=host, nans=nans, kernel_lines=kernel_lines
    )
    return ClusterRecording(client, {**settings, "max_bytes": min(bound, SENDERS_MAX_BYTES)}, bound)


class _ClusterFeed(JointFeed):
    aside = staticmethod(errands.aside)


class ClusterRecording:
    """The workers' recordings as one. Use it in a `with` block, or call `stop`."""

    def __init__(self, client: Client, settings: dict[str, Any], max_bytes: int) -> None:
        self._client = client
        self._name = f"cudaviz-{uuid.uuid4().hex}"
        self._feed = _ClusterFeed(max_bytes)
        self._clock = client.sync(offset_to_scheduler, client.scheduler)
        self._queue = Queue(self._name, client, maxsize=_QUEUED_MESSAGES)
        # The address of each sender that has more to send.
        self._sending: dict[str, str] = {}
        self._unseen_assertions: list[str] = []
        self._sources = TaskSources()
        self._reading = threading.Lock()
        self._stopped = threading.Event()
        self._reads = 0
        self._reader = _native.Errand(self._keep_reading)
        self._reader.wake(_READ_EVERY_SECONDS)
        try:
            client.register_plugin(RecorderPlugin(self._name, settings))
        except BaseException as error:
            self.stop()
            if isinstance(error, CudavizError) or not isinstance(error, Exception):
                raise
            raise RecordingError(
                f"A worker could not start recording: {error!r}. "
                "Install this version of cudaviz on every worker."
            ) from error

    @property
    def active(self) -> bool:
        return not self._stopped.is_set()

    @property
    def feed(self) -> Feed:
        return self._feed

    @property
    def trace(self) -> Trace:
        """A consistent copy of what has arrived. After `stop`, that is everything."""
        return Trace(self._feed.snapshot())

    def show(self) -> "TraceView":
        """A notebook view that grows as the workers run, with lanes for each."""
        from cudaviz.views.live.widget import TraceView

        return TraceView.live(self._feed, wrap=Trace) if self.active else self.trace.show()

    def stop(self) -> None:
        """Stop on every worker, and fetch the rest. Raises a failed assertion that no task did."""
        if not self.active:
            return
        try:
            # A worker that dies now makes this fail, after the others were told.
            with self._asking("stopping the workers' recordings", KeyError, ValueError):
                self._client.unregister_worker_plugin(self._name)
            deadline = time.monotonic() + _PATIENCE_SECONDS
            while self._read(roll_call=True) and self._sending and time.monotonic() < deadline:
                time.sleep(_READ_EVERY_SECONDS)
        finally:
            self._stopped.set()
            self._reader.close()
            self._sources.close()
            with self._reading:
                for sender in self._sending:
                    self._feed.lose(sender, _CUT_OFF)
                self._feed.publish(last=True)
            self._queue.close()
        if self._unseen_assertions:
            raise DeviceAssertionError("\n\n".join(self._unseen_assertions))

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.stop()

    def __repr__(self) -> str:
        return f"<cudaviz recording of a Dask cluster: {'running' if self.active else 'stopped'}>"

    @contextlib.contextmanager
    def _asking(self, doing: str, *if_gone: type[Exception]) -> Iterator[None]:
        """The scheduler may be gone. `if_gone` is how Dask says that a worker or a plugin is."""
        try:
            with contextlib.suppress(OSError, *if_gone):
                yield
        except Exception as error:
            # A client that is closed under a call raises errors of every kind.
            if self._client.status == "running":
                internal_errors.report(doing, error, self._feed.errors)

    def _keep_reading(self) -> None:
        self._reads += 1
        self._read(roll_call=self._reads % _READS_BETWEEN_ROLL_CALLS == 0)
        self._reader.wake(_READ_EVERY_SECONDS)

    def _read(self, *, roll_call: bool) -> bool:
        """Take in what is queued. False if the scheduler cannot be reached."""
        with self._reading:
            if not self.active or self._client.status != "running":
                return False
            earlier = dict(self._sending)
            contents = None
            with self._asking("reading the workers' events"):
                # The roll call comes first: a worker that leaves in good order has sent by then.
                present = self._client.nthreads() if roll_call else None
                contents = self._queue.get(batch=True)
            if contents is None:
                return False
            for content in contents:
                self._take(msgspec.msgpack.decode(content, type=Message))
            for sender, address in earlier.items():
                if present is not None and address not in present and sender in self._sending:
                    del self._sending[sender]
                    self._feed.lose(sender, _DIED)
            self._feed.publish()
        return True

    def _take(self, message: Message) -> None:
        unpacked = (container.read(io.BytesIO(batch), message.name) for batch in message.batches)
        batches = [self._sources.completed(message.sender, batch) for batch in unpacked]
        offset = clocks.between(message.clock, self._clock)
        self._feed.add(message.sender, message.name, offset, batches)
        self._sending[message.sender] = message.address
        if message.unseen_assertion:
            self._unseen_assertions.append(f"On {message.name}: {message.unseen_assertion}")
        if message.last:
            del self._sending[message.sender]
            if message.failure:
                self._feed.refuse(message.sender, message.failure)
            else:
                self._feed.end(message.sender)
