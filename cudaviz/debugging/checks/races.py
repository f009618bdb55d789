"""The order of work on the GPU, as vector clocks, and which uses of a block race for want of it.

Ticks come from one counter for the process. Work is known by its stream and by a tick taken
before it was queued, so an event or a synchronisation covers every tick drawn so far.
"""

import itertools
import math
from collections import OrderedDict
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from cudaviz.debugging.addresses import Mode
from cudaviz.debugging.checks.reports import Problem

# Beyond these, the least recently used are forgotten, and their work counts as finished.
MAX_STREAMS = 1024
MAX_EVENTS = 16384

# For each stream, the tick up to which its work comes first.
Clock: TypeAlias = dict["Stream", int]
# Different uses that are remembered for one block on one stream.
MAX_USES = 64
_OVERLAP_WORK: Any = 10_000  # Older stubs of NumPy allow only 0 and -1.
_VERBS = {"read": "reads", "write": "writes", "atomic": "updates"}


class Stream:
    """`kind` is "legacy", "blocking" (which takes turns with the legacy one) or "non_blocking"."""

    __slots__ = ("context", "finished", "follows", "id", "kind")

    def __init__(self, stream_id: int, context: int, kind: str) -> None:
        self.id = stream_id
        self.context = context
        self.kind = kind
        self.follows: Clock = {}
        # The host has seen its work up to this tick end, which orders it for every thread.
        self.finished = 0


class StreamOrder:
    """The order that streams, events and the host's waits have set so far. Not thread-safe."""

    def __init__(self) -> None:
        self._ticks = itertools.count(1)
        self._streams: OrderedDict[int, Stream] = OrderedDict()
        self._events: OrderedDict[int, Clock] = OrderedDict()
        self._legacy: dict[int, Stream] = {}
        # By context, the blocking streams used since its legacy stream last was.
        self._blocking: dict[int, set[Stream]] = {}

    def tick(self) -> int:
        return next(self._ticks)

    def known(self, stream_id: int) -> Stream | None:
        if stream := self._streams.get(stream_id):
            self._streams.move_to_end(stream_id)
        return stream

    def add(self, stream_id: int, context: int, kind: str) -> Stream:
        stream = self._streams[stream_id] = Stream(stream_id, context, kind)
        if kind == "legacy":
            self._legacy[context] = stream
        if len(self._streams) > MAX_STREAMS:
            _, oldest = self._streams.popitem(last=False)
            self._finish(self._clock(oldest))
            self._blocking.get(oldest.context, set()).discard(oldest)
        return stream

    @staticmethod
    def precedes(earlier: Stream, tick: int, stream: Stream) -> bool:
        """Whether the work of `earlier` at `tick` ends before the latest of `stream` starts."""
        return earlier is stream or tick <= max(earlier.finished, stream.follows.get(earlier, 0))

    def enqueue(self, stream: Stream) -> None:
        """Something is queued on `stream`, with the waits that the legacy stream implies."""
        if stream.kind == "legacy":
            for other in self._blocking.pop(stream.context, ()):
                _join(stream, self._clock(other))
        elif stream.kind == "blocking":
            self._blocking.setdefault(stream.context, set()).add(stream)
            if legacy := self._legacy.get(stream.context):
                _join(stream, self._clock(legacy))

    def record(self, event: int, stream: Stream) -> None:
        self.enqueue(stream)
        self._events[event] = self._clock(stream)
        self._events.move_to_end(event)
        if len(self._events) > MAX_EVENTS:
            self._finish(self._events.popitem(last=False)[1])

    def wait(self, stream: Stream, event: int) -> None:
        self.enqueue(stream)
        _join(stream, self._events.get(event, {}))

    def event_finished(self, event: int) -> None:
        self._finish(self._events.pop(event, {}))

    def stream_finished(self, stream: Stream) -> None:
        self.enqueue(stream)
        self._finish(self._clock(stream))
        stream.follows = {}

    def context_finished(self, context: int) -> None:
        for stream in list(self._streams.values()):
            if stream.context == context:
                self._finish(self._clock(stream))
                stream.follows = {}
        self._blocking.pop(context, None)

    def all_finished(self) -> None:
        for context in {stream.context for stream in self._streams.values()}:
            self.context_finished(context)

    def _clock(self, stream: Stream) -> Clock:
        stream.follows = {other: at for other, at in stream.follows.items() if at > other.finished}
        return {**stream.follows, stream: self.tick()}

    @staticmethod
    def _finish(clock: Clock) -> None:
        for stream, tick in clock.items():
            stream.finished = max(stream.finished, tick)


def _join(stream: Stream, clock: Clock) -> None:
    for other, tick in clock.items():
        if other is not stream and tick > stream.follows.get(other, 0):
            stream.follows[other] = tick


class Footprint(NamedTuple):
    """The bytes that an array covers. Without `strides` they are `itemsize` bytes in a row."""

    address: int
    itemsize: int
    shape: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()

    def size(self) -> int:
        return self.itemsize * math.prod(self.shape)

    def bounds(self) -> tuple[int, int]:
        spans = [(length - 1) * step for length, step in zip(self.shape, self.strides, strict=True)]
        low = self.address + sum(span for span in spans if span < 0)
        return low, self.address + sum(span for span in spans if span > 0) + self.itemsize

    def overlaps(self, other: "Footprint") -> bool:
        (low, high), (other_low, other_high) = self.bounds(), other.bounds()
        if high <= other_low or other_high <= low:
            return False
        if not (self.shape or other.shape):
            return True
        try:
            return np.shares_memory(self._stand_in(), other._stand_in(), _OVERLAP_WORK)
        except np.exceptions.TooHardError:
            return False

    def _stand_in(self) -> np.ndarray:
        # NumPy compares addresses and strides only, so it never reads this device address.
        interface = dict(
            version=3,
            data=(self.address, True),
            typestr="|u1",
            shape=(*self.shape, self.itemsize),
            strides=(*self.strides, 1),
        )
        return np.asarray(SimpleNamespace(__array_interface__=interface))


class Access(NamedTuple):
    """One operation's use of one array."""

    stream: Stream
    tick: int
    mode: Mode
    footprint: Footprint
    operation: str
    stack_id: int | None = None
    # The values that pick which part of the footprint is used, where something does.
    offsets: tuple[int, ...] = ()
    # It used an array that has been freed since, and whose memory the pool handed out again.
    freed: bool = False


class History:
    """The uses of one block that may still be running, oldest first on each stream."""

    __slots__ = ("_uses",)

    def __init__(self) -> None:
        self._uses: dict[Stream, dict[object, Access]] = {}

    def add(self, access: Access) -> list[Access]:
        """Returns, for each other stream, the latest use that `access` races with."""
        if (uses := self._uses.get(access.stream)) is None:
            uses = self._uses[access.stream] = {}
        key = (access.mode, access.footprint, access.offsets)
        uses.pop(key, None)
        uses[key] = access
        if len(uses) > MAX_USES:
            del uses[next(iter(uses))]
        return list(self._races(access)) if len(self._uses) > 1 else []

    def _races(self, access: Access) -> Iterator[Access]:
        for stream, uses in list(self._uses.items()):
            if stream is access.stream:
                continue
            found = None
            for earlier in reversed(uses.values()):
                if StreamOrder.precedes(stream, earlier.tick, access.stream):
                    break
                if _conflict(earlier, access):
                    if not _may_be_apart(earlier, access):
                        found = earlier
                        break
                    found = found or earlier
            if found:
                yield found
            elif next(reversed(uses.values())).tick <= stream.finished:
                del self._uses[stream]

    def inherit(self, earlier: "History", allocation_stream: int) -> None:
        """From the last owner of this memory: a pool orders only its own stream."""
        for stream, uses in earlier._uses.items():
            if stream.id != allocation_stream:
                for access in uses.values():
                    if access.tick > stream.finished:
                        self.add(access._replace(freed=True))


def _conflict(earlier: Access, later: Access) -> bool:
    compatible = earlier.mode == later.mode != "write"
    return not compatible and earlier.footprint.overlaps(later.footprint)


def _may_be_apart(earlier: Access, later: Access) -> bool:
    """Whether the two may share an array on purpose, each working on a part of its own."""
    if earlier.offsets and later.offsets:
        return earlier.offsets != later.offsets
    shifted, other = (earlier, later) if earlier.offsets else (later, earlier)
    (low, high), (other_low, other_high) = shifted.footprint.bounds(), other.footprint.bounds()
    return bool(shifted.offsets) and other_high - other_low < high - low


def describe(earlier: Access, later: Access, size: int) -> Problem:
    """A race on an array of `size` bytes."""
    first, second = _name(earlier.stream), _name(later.stream)
    message = f"`{later.operation}` {_VERBS[later.mode]} a {size:,}-byte array on {second}"
    other = f"`{earlier.operation}` {_VERBS[earlier.mode]}"
    if earlier.freed:
        return Problem(
            "reused",
            "warning",
            f"{message}, in memory that the pool took back from an array which {other} on "
            f"{first}. No event or wait orders the two.",
            f"Keep the earlier array until {first} is done with it, or allocate it there.",
        )
    message += f", and {other} it on {first}. No event or wait orders the two."
    fix = (
        "Make the later stream wait for the earlier one, with "
        "`later.wait_event(earlier.record())`, or do both on one stream."
    )
    if _may_be_apart(earlier, later):
        message += " An offset or index picks the part that is used, so they may never meet."
        return Problem("parts", "info", message, f"Nothing, if the parts are apart. Else: {fix}")
    return Problem("unordered", "warning", message, fix)


def _name(stream: Stream) -> str:
    return "the default stream" if stream.kind == "legacy" else f"stream {stream.id}"
